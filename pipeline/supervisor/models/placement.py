"""Shares out the devices of every platform that the server uses."""

from pipeline.config import Config, Settings
from pipeline.platforms.base import Devices, Placement
from pipeline.platforms.registry import platform_of


class DeviceAllocator:
    def __init__(self, config: Config, cpu_limit: int | None = None) -> None:
        platforms = {platform_of(each.settings) for each in config.models}
        self._devices = {each: each.devices(config, cpu_limit) for each in platforms}

    def devices(self, settings: Settings) -> Devices:
        return self._devices[platform_of(settings)]

    def allocate(
        self, settings: Settings, taken: list[Placement], leaving: list[Placement]
    ) -> list[Placement]:
        """Returns a placement for each replica. `leaving` are those that a reload replaces."""
        taken, leaving = (
            [x for x in xs if x.platform == settings.device] for xs in (taken, leaving)
        )
        return self.devices(settings).allocate(settings, taken, leaving)
