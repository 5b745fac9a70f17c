"""Describes the paper's result tables: their training data, their evaluations, and the scores that the paper
reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Evaluation:
    """One call of `objdream eval` that scores a row of a table."""

    benchmark: str
    """The benchmark's name on the command line, such as `libero`."""
    episodes: int
    """The total number of episodes in the benchmark's protocol."""
    options: Sequence[str] = ()
    """Further options for `objdream eval`."""


@dataclass(frozen=True)
class Table:
    """One of the paper's result tables, which `objdream reproduce` trains and scores."""

    recipe: str | None
    """The name of the recipe to train with, or None for the tabletop table, which uses the `tiny` preset."""
    data: str
    """A description of the training data, which is shown to the user."""
    rows: Mapping[str, Sequence[str]]
    """The components that are turned off in each row, by the row's name."""
    evaluations: Mapping[str, Evaluation]
    """The evaluations of every row, by their titles."""
    paper: Mapping[str, float]
    """The success rates that the paper reports, in percent."""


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
TABLETOP_DEMONSTRATIONS = 50
TABLETOP_TRIALS = 40

_LIBERO_DATA = (
    "LIBERO's human demonstrations of Spatial, Object, Goal and Long: 40 tasks, about 50 each, in HDF5 or LeRobot"
)
_PLUS = Evaluation("libero-plus", 10_030)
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
        {"LIBERO": Evaluation("libero", 2000), "LIBERO-Plus": _PLUS},
        {"LIBERO": 98.6, "LIBERO-Plus": 84.4}
        | {"LIBERO-Plus, language": 90.6, "LIBERO-Plus, light": 98.4}
        | {"LIBERO-Plus, background": 98.5, "LIBERO-Plus, noise": 88.6},
    ),
    "robotwin": Table(
        "robotwin",
        "RoboTwin 2.0's 50 demo_clean demonstrations of each of the eight tasks, for aloha-agilex",
        FULL,
        {name: Evaluation("robotwin", 800, ["--shift", name.lower()]) for name in ("Easy", "Hard")},
        {"Easy": 60.25, "Hard": 22.75},
    ),
    "ablations": Table(
        "libero",
        _LIBERO_DATA,
        ABLATIONS,
        {"LIBERO-Long": Evaluation("libero", 500, ["--suite", "libero_10"]), "LIBERO-Plus": _PLUS},
        _ABLATION_SCORES,
    ),
    "tabletop": Table(
        None,
        f"{TABLETOP_DEMONSTRATIONS} scripted demonstrations, which are collected unless a dataset is named",
        ABLATIONS,
        {
            name: Evaluation(
                "tabletop", count * TABLETOP_TRIALS, ["--shift", shift, "--episodes", str(TABLETOP_TRIALS)]
            )
            for name, shift, count in [("No shift", "none", 1), ("Seven shifts", "all", 7)]
        },
        _ABLATION_SCORES,
    ),
}

# The most important settings for which the paper gives no value.
SETTINGS_NOT_IN_PAPER = (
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
