"""The formats in which linear weights are held. `--quantization` takes the name of one."""

from msgspec import Struct


class WeightFormat(Struct, frozen=True):
    """A platform lists the formats that it runs, in `Platform.formats`."""

    name: str
    bits: int | None = None  # of a signed integer, beside a scale; None keeps the model's dtype

    def weight_bytes(self, parameters: int, dtype_bytes: int) -> int:
        """Returns the bytes of so many parameters. The scales, up to 3% more, are left out."""
        return parameters * self.bits // 8 if self.bits else parameters * dtype_bytes


UNQUANTIZED = WeightFormat("none")
INT8 = WeightFormat("int8", bits=8)
WEIGHT_FORMATS = {each.name: each for each in (UNQUANTIZED, INT8)}
