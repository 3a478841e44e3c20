"""vLLM's CUDA platform, answered by the stand-in GPU."""

from vllm.platforms.cuda import CudaPlatformBase
from vllm.platforms.interface import DeviceCapability

from vllm_ck_moe.check.stand_in import card

_ANY_NUMBER = 1 << 16


class StandInPlatform(CudaPlatformBase):
    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        return DeviceCapability(card.major, card.minor)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return card.name

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return card.total_memory

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return card.multi_processor_count

    @classmethod
    def device_count(cls) -> int:
        return _ANY_NUMBER

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False
