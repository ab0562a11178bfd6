import pytest

from pipeline.commands.flags import parse_command
from pipeline.config import ModelSettings
from pipeline.errors import StartupError
from tests.support.server import ROOT

TWO_MODELS = """version = 1  # café
max_num_seqs = 1
max_queue = 1
dtype = "float32"
port = 1

[models.a]
model_dir = "org/a"
aliases = ["b", "c"]
max_num_seqs = 2
max_queue = 2

[models."d-1.5"]
model_dir = "org/d"
load_at_start = false
"""


@pytest.fixture
def read(tmp_path):
    def run(text, *flags, **environment):
        (path := tmp_path / "server.toml").write_bytes(
            text if type(text) is bytes else text.encode()
        )
        return parse_command(["--config", str(path), *flags], environment).config

    return run


def test_precedence_is_flag_variable_model_table_top_level_default(read):
    first, second = read(TWO_MODELS).models
    assert (first.settings.served_model_name, first.load_at_start) == (("a", "b", "c"), True)
    assert (second.name, second.load_at_start) == ("d-1.5", False)
    assert (first.settings.max_queue, second.settings.max_queue) == (2, 1)
    assert first.settings.dtype == "float32"
    variables = {"PIPELINE_MAX_QUEUE": "3", "PIPELINE_MAX_NUM_SEQS": "3", "PIPELINE_PORT": "3"}
    config = read(TWO_MODELS, "--max-num-seqs", "4", **variables)
    assert [(x.settings.max_queue, x.settings.max_num_seqs) for x in config.models] == [(3, 4)] * 2
    assert (config.server.port, config.server.host) == (3, "127.0.0.1")


def test_a_file_need_not_declare_a_model_and_a_flag_can_replace_its_only_one(read):
    [only] = read("version = 1\napi_key = 'k,l'", "--model-dir", "m").models
    assert (only.settings.model_dir, only.settings.api_key) == ("m", ("k,l",))
    [only] = read("version = 1\n[models.a]\nmodel_dir = 'x'", PIPELINE_MODEL_DIR="y").models
    assert (only.name, only.settings.model_dir) == ("a", "y")
    with pytest.raises(StartupError, match="--model-dir cannot go with a file of several"):
        read(TWO_MODELS, "--model-dir", "m")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_windows_encodings_and_line_endings_are_read(read, encoding):
    assert read(TWO_MODELS.replace("\n", "\r\n").rstrip().encode(encoding)) == read(TWO_MODELS)


def test_paths_are_relative_to_the_config_file(read, tmp_path):
    (tmp_path / "models").mkdir()
    assert read("version = 1\nmodel_dir = 'models'").server.served_model_name == ("models",)
    config = read(
        TWO_MODELS.replace("org/a", "models/later").replace(
            "port = 1", "tls_cert = 'cert.pem'\nchat_template = '{{ x }}'"
        )
    )
    assert [x.settings.model_dir for x in config.models] == [
        str(tmp_path / "models/later"),
        "org/d",
    ]
    assert (config.server.tls_cert, config.server.chat_template) == (
        f"{tmp_path}/cert.pem",
        "{{ x }}",
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "", "has no version, and this server reads `version = 1`"),
        ("version = 1", "version = 2", "has version 2"),
        ("port = 1", "prot = 1", "unknown key 'prot'; did you mean port?"),
        ("max_queue = 2", "Max-Queue = 2", "'Max-Queue' in [models.a]; did you mean max_queue?"),
        ("max_queue = 2", "api_keys = 2", "did you mean api_key?"),
        ("port = 1", r'api_key_file = "\u0000"', "api_key_file has a NUL"),
        ("aliases", "alias", "did you mean aliases?"),
        ("aliases", "served_model_name", "did you mean aliases?"),
        ("max_queue = 2", "port = 2", "it is for the whole server"),
        ("port = 1", "load_at_start = true", "it belongs in a [models.NAME] table"),
        ("[models.a]", "[model.a]", "did you mean models?"),
        ("[models.a]", "[[models]]", "such as [models.NAME]"),
        ('"d-1.5"', "d-1.5", "put a name with dots in quotes"),
        ("port = 1", 'port = "http"', 'port cannot be "http": Expected `int`, got `str`'),
        ("port = 1", "port = 80.5", "port cannot be 80.5: Expected `int`, got `float`"),
        ("port = 1", "port = 70000", "port cannot be 70000: Expected `int` <= 65535"),
        ("port = 1", "port = 1979-05-27", 'port cannot be "1979-05-27"'),
        ("port = 1", "kv_cache_gb = nan", "kv_cache_gb cannot be NaN"),
        ("port = 1", "host = 5", "host cannot be 5: Expected `str`, got `int`; put it in quotes"),
        ("port = 1", "batch_buckets = ['x']", 'batch_buckets cannot be ["x"]: Expected `int`'),
        ("= false", "= False", "TOML writes true and false in lower case"),
        ("= false", '= "never"', "Expected `bool`"),
        ('"float32"', '"fp32"', 'dtype cannot be "fp32": did you mean float32?'),
        ('"c"]', '"d-1.5"]', "the name 'd-1.5' in [models.\"d-1.5\"] is taken"),
        ('model_dir = "org/d"', "", '[models."d-1.5"] has no model_dir'),
        ('"org/d"', r'"C:\models"', "(at line 14, column 18); a path with \\ goes in 'single"),
        ("port = 1", "port = 1\nport = 2", "is not valid TOML"),
        ("port = 1", "admin_key = 123456789", "admin_key cannot be that"),
        ('"org/d"', '"é"', 'model_dir in [models."d-1.5"] is not UTF-8'),
    ],
)
def test_a_mistake_is_named(read, old, new, message):
    with pytest.raises(StartupError) as caught:
        read(TWO_MODELS.replace(old, new).encode("cp1252"))
    assert message in str(caught.value)
    assert "123456789" not in str(caught.value)


def test_the_shipped_file_is_the_documented_one_and_each_models_settings_are_listed():
    path, page = ROOT / "deploy/server.toml", (ROOT / "docs/serving.md").read_text()
    config = parse_command([], {"PIPELINE_CONFIG": str(path)}).config
    assert [each.settings.data_parallel_size for each in config.models] == [2, 1]
    assert path.read_text().partition("\n")[2] in page
    table = (ROOT / "docs/configuration.md").read_text().partition("### For the whole server")[0]
    for name in ModelSettings.__struct_fields__:
        assert f"`--{name.replace('_', '-')}`" in table
