"""The check that a faster way to run a policy, such as quantisation or an export, keeps its final actions."""

import numpy as np

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.vla.spec.policy_spec import PolicySpec

TOLERANCE = 0.02  # the largest allowed change of an action, as a fraction of its dimension's range


def check_action_change(before: np.ndarray, after: np.ndarray, spec: PolicySpec, cause: str, fix: str) -> float:
    """Returns the largest change of an action, as a fraction of its range. Raises an error above `TOLERANCE`.

    `before` and `after` are the actions [..., A] for the same inputs. The error names the change's `cause` and `fix`.
    """
    ranges = np.subtract(spec.actions.maximum, spec.actions.minimum)
    change = float((np.abs(after - before) / np.where(ranges > 0, ranges, 1)).max())
    if change > TOLERANCE:
        raise ObjDreamError(
            f"{cause} moves this policy's actions by {change:.1%} of their range, over the limit of "
            f"{TOLERANCE:.0%}: {fix}",
            ErrorCode.INVALID_SETTING,
        )
    return change
