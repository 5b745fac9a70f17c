import pytest
from hypothesis import given
from hypothesis import strategies as st

from objdream.core.config.overrides import override, preset_config
from objdream.core.train.journal import StageStart
from objdream.core.train.schedule import ALWAYS_CACHED_FRAMES, Schedule

STRIDES = [2**power for power in range(20)]


@given(st.integers(1, 100_000), st.integers(1, 5_000_000))
def test_a_stage_caches_as_many_frames_as_it_can_use_and_no_more(steps, frames):
    config = override(preset_config("tiny"), {"stage2.steps": steps})
    stride = Schedule.plan(config, 2, None, StageStart(), frames, 1).stride(STRIDES, frames, 4)
    usable = max(ALWAYS_CACHED_FRAMES, steps * 32 / 4)
    assert frames / stride <= usable and (stride == 1 or 2 * frames / stride > usable)


@pytest.mark.parametrize("preset", ["tiny", "small", "paper"])
def test_the_defaults_use_every_frame_of_fifty_demonstrations(preset):
    config = preset_config(preset)
    frames = 50 * 20 * 30  # of 20 seconds at 30 Hz
    schedule = Schedule.plan(config, 2, None, StageStart(), frames, 1)
    assert schedule.stride(STRIDES, frames * (config.stage2.augmentations or 1), config.stage2.samples_per_frame) == 1
