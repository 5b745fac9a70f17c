"""What openpi's DROID client requires of a policy."""

from objdream.core.errors import ObjDreamError
from objdream.vla.spec.policy_spec import PolicySpec

EXTERIOR = "observation/exterior_image_1_left"
WRIST = "observation/wrist_image_left"
JOINT_POSITION = "observation/joint_position"
GRIPPER_POSITION = "observation/gripper_position"
JOINTS = 7
CHUNK = 10  # actions, on which it insists
FPS = 15
RATE_TOLERANCE = 0.1


def require_droid_policy(spec: PolicySpec) -> None:
    """Refuses a policy whose actions that client would reject, or would run as something that they are not."""
    client = "openpi's DROID client"
    if (len(spec.actions), len(spec.states)) != (JOINTS + 1, JOINTS + 1):
        raise ObjDreamError(
            f"{client} has {JOINTS} joints and a gripper, but the policy's actions and states have "
            f"{len(spec.actions)} and {len(spec.states)} numbers: train on DROID's joint velocities and positions"
        )
    if "target" in spec.motion.kinds[:JOINTS]:
        raise ObjDreamError(
            f"{client} runs actions as joint velocities, but the policy's are positions: train on velocities, "
            "or send the joints and the gripper as `state` from a client that commands positions"
        )
    if abs(spec.fps / FPS - 1) > RATE_TOLERANCE:
        raise ObjDreamError(
            f"{client} runs at {FPS} Hz, but the policy was trained at {spec.fps:g} Hz: train on data of that rate"
        )
    if spec.horizon < CHUNK:
        raise ObjDreamError(
            f"{client} needs {CHUNK} actions, but the policy gives {spec.horizon}: "
            f"train with --set policy.horizon={CHUNK}"
        )
    if len(spec.cameras) > 2:
        raise ObjDreamError(
            f"{client} sends 2 cameras, but the policy needs {len(spec.cameras)}: "
            "train with data.cameras set to one exterior camera and the wrist's"
        )
