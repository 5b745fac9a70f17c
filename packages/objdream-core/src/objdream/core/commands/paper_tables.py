"""The paper's tables: what each is trained on and scored by, and the scores that the paper's text gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Benchmark:
    world: str
    episodes: int  # in all, by its protocol
    options: Sequence[str] = ()  # of `objdream eval`


@dataclass(frozen=True)
class Table:
    recipe: str | None  # None for the defaults of `tiny`
    data: str
    rows: Mapping[str, Sequence[str]]  # the components that each turns off
    benchmarks: Mapping[str, Benchmark]
    paper: Mapping[str, float]  # success in percent


FULL: Mapping[str, Sequence[str]] = {"full": ()}
ABLATIONS = {
    **FULL,
    "backbone": ("object_interface",),
    "no-relation-no-dynamics": ("relation", "dynamics"),
    "no-relation": ("relation",),
    "no-dynamics": ("dynamics",),
    "no-factorized-injection": ("factorized_injection",),
    "no-routing": ("routing",),
}
TABLETOP_DEMONSTRATIONS, TABLETOP_TRIALS = 50, 40

_LIBERO_DATA = (
    "LIBERO's human demonstrations of Spatial, Object, Goal and Long: 40 tasks, about 50 each, in HDF5 or LeRobot"
)
_PLUS = Benchmark("libero-plus", 10_030)
_ABLATION_SCORES = {
    "LIBERO-Plus, full": 84.4,
    "LIBERO-Plus, backbone": 81.2,
    "LIBERO-Plus, no-relation": 84.1,
    "LIBERO-Plus, no-dynamics": 83.2,
    "LIBERO-Plus, no-factorized-injection": 82.5,
    "LIBERO-Plus, no-routing": 82.6,
}

TABLES = {
    "libero": Table(
        "libero",
        _LIBERO_DATA,
        FULL,
        {"LIBERO": Benchmark("libero", 2000), "LIBERO-Plus": _PLUS},
        {"LIBERO": 98.6, "LIBERO-Plus": 84.4}
        | {"LIBERO-Plus, language": 90.6, "LIBERO-Plus, light": 98.4}
        | {"LIBERO-Plus, background": 98.5, "LIBERO-Plus, noise": 88.6},
    ),
    "robotwin": Table(
        "robotwin",
        "RoboTwin 2.0's 50 demo_clean demonstrations of each of the eight tasks, for aloha-agilex",
        FULL,
        {name: Benchmark("robotwin", 800, ["--shift", name.lower()]) for name in ("Easy", "Hard")},
        {"Easy": 60.25, "Hard": 22.75},
    ),
    "ablations": Table(
        "libero",
        _LIBERO_DATA,
        ABLATIONS,
        {"LIBERO-Long": Benchmark("libero", 500, ["--suite", "libero_10"]), "LIBERO-Plus": _PLUS},
        _ABLATION_SCORES,
    ),
    "tabletop": Table(
        None,
        f"{TABLETOP_DEMONSTRATIONS} scripted demonstrations, which it collects unless a dataset is named",
        ABLATIONS,
        {
            name: Benchmark("tabletop", count * TABLETOP_TRIALS, ["--shift", shift, "--episodes", str(TABLETOP_TRIALS)])
            for name, shift, count in [("No shift", "none", 1), ("Seven shifts", "all", 7)]
        },
        _ABLATION_SCORES,
    ),
}

# The settings that matter most among those that the paper does not give.
UNSTATED = (
    "stage1.steps",
    "stage2.steps",
    "stage3.steps",
    "stage2.batch_size",
    "stage2.learning_rate",
    "stage2.vlm_learning_rate",
    "stage2.noise_draws",
    "stage2.action_weight",
    "stage2.demonstrated_share",
    "encoder.backbone",
    "encoder.reference",
    "encoder.text",
    "encoder.width",
    "encoder.window",
    "encoder.slots",
    "policy.horizon",
    "policy.flow_steps",
    "policy.eta_max",
    "policy.gamma",
)
