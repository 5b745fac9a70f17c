"""Meta-World's tasks: their instructions, their tiers of difficulty, and the objects that annotation gets boxes for."""

import json
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from typing import NamedTuple

from objdream.core.errors import ErrorCode, ObjDreamError

# The instructions and tiers belong to LeRobot's protocol, so they are read from its package. Nothing is imported.
PROTOCOL_FILE = "lerobot/sim/integrations/metaworld_config.json"
GRIPPER_BODY = "right_hand"
SITE = "site:"

_GOAL = {"goal marker": f"{SITE}goal"}
_WALL = {"wall": "wall"}
_COFFEE = {"mug": "obj", "coffee machine": "coffee_machine"}
# For each group of tasks, the objects' phrases with their MuJoCo bodies. A goal marker is a site, and has no body.
_OBJECTS: dict[str, dict[str, str]] = {
    "assembly disassemble": {"nut": "RoundNut", "peg": "peg"},
    "basketball": {"basketball": "bsktball", "basket": "hooplink"},
    "bin-picking": {"puck": "obj", "blue bin": "bin_goal"},
    "box-close": {"cover": "boxbodytop", "box": "boxbody"},
    "button-press button-press-topdown": {"button": "button"},
    "button-press-wall button-press-topdown-wall": _WALL | {"button": "button"},
    "coffee-button": {"coffee button": "cmbutton"},
    "coffee-pull": _COFFEE | {"goal marker": f"{SITE}mug_goal"},
    "coffee-push": _COFFEE,
    "dial-turn": {"dial": "dial"},
    "door-open door-close": {"door": "door_link"},
    "door-lock door-unlock": {"lock": "lock_link"},
    "drawer-open drawer-close": {"drawer": "drawer_link"},
    "faucet-open faucet-close": {"faucet": "faucetBase"},
    "hammer": {"hammer": "hammerbody", "screw": "nail_link"},
    "handle-press handle-press-side handle-pull handle-pull-side": {"handle": "handle_link"},
    "lever-pull": {"lever": "lever_link1"},
    "peg-insert-side": {"peg": "peg", "box": "box"},
    "peg-unplug-side": {"plug": "plug1"},
    "plate-slide plate-slide-side plate-slide-back plate-slide-back-side": {
        "plate": "puck_channel",
        "cabinet": "puck_goal",
    },
    "hand-insert pick-out-of-hole pick-place push push-back sweep-into": {"puck": "obj"} | _GOAL,
    "pick-place-wall push-wall": {"puck": "obj"} | _WALL | _GOAL,
    "reach": _GOAL,
    "reach-wall": _WALL | _GOAL,
    "shelf-place": {"puck": "obj", "shelf": "shelf"},
    "soccer": {"soccer ball": "soccer_ball", "soccer goal": "goal_whole"},
    "stick-push stick-pull": {"stick": "stick", "thermos": "object"} | _GOAL,
    "sweep": {"puck": "obj"},
    "window-open window-close": {"window": "windowb_a"},
}
OBJECTS = {f"{name}-v3": objects for names, objects in _OBJECTS.items() for name in names.split()}


class Task(NamedTuple):
    """What the protocol says about one task."""

    instruction: str
    tier: str


@cache
def load_tasks() -> dict[str, Task]:
    """Returns the 50 tasks by name, such as `pick-place-v3`."""
    try:
        protocol = json.loads(distribution("lerobot").locate_file(PROTOCOL_FILE).read_text())
    except (PackageNotFoundError, FileNotFoundError) as error:
        raise ObjDreamError(
            "Meta-World's instructions come from LeRobot 0.7, which this Python lacks: "
            "run `make metaworld`, and add --python .venv/metaworld/bin/python",
            ErrorCode.NOT_INSTALLED,
        ) from error
    tiers = {name: tier for tier, names in protocol["DIFFICULTY_TO_TASKS"].items() for name in names}
    return {name: Task(instruction, tiers[name]) for name, instruction in protocol["TASK_DESCRIPTIONS"].items()}
