"""A cache folder for a server's first start."""

from pipeline.machine import cache_folder


def fresh_cache(folder):
    """Returns the environment for a cache that holds only the CPU's kernels, which build slowly."""
    (kernels := cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
    (folder / "neuron-pipeline").mkdir()
    (folder / "neuron-pipeline/kernels").symlink_to(kernels)
    return {"XDG_CACHE_HOME": str(folder)}
