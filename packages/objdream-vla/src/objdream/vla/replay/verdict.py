"""Decides go or no-go for a trial on the robot, and gives each reason as a sentence."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from objdream.vla.replay.actions import BASELINES
from objdream.vla.replay.findings import Findings, Joint

MIN_EPISODES = 3
MIN_ORIGINS = 50
MIN_GAIN = 0.1  # the fraction by which the error must be below the better baseline's
MIN_WINS = 2 / 3  # the fraction of the episodes in which the error must be below that baseline's
MAX_JOINT_RATIO = 2.0  # the largest ratio of a joint's error to its baseline's error
SMALL_JOINT_ERROR = 0.05  # an error below this fraction of a joint's range always passes
MAX_JITTER_RATIO = 2.0  # the largest ratio of the policy's jitter to the demonstrations' jitter
SMALL_JITTER = 0.005  # this much, in a range of 2, always passes, because scripted demonstrations may have none
MIN_SHUFFLED_RATIO = 1.1  # an input is ignored if shuffling it multiplies the error by less than this

BASELINE_WORDS = {"holding_still": "holding still", "holding_last_command": "holding the last command"}
OPEN_LOOP = (
    "A low open-loop error does not prove success on a robot. Here every prediction starts from a recorded moment, "
    "and on a robot the policy must recover from its own mistakes."
)


class Check(NamedTuple):
    """The result of one check, with a sentence that explains it."""

    passed: bool
    sentence: str


class Verdict(NamedTuple):
    """The results of all the checks. The verdict is go if every check passed."""

    checks: list[Check]
    cautions: list[str]  # remarks that do not affect the verdict

    @property
    def is_go(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def reasons(self) -> list[str]:
        """Returns the sentences of the checks that failed, or of all the checks for a go."""
        return [check.sentence for check in self.checks if check.passed == self.is_go]


def judge(findings: Findings) -> Verdict:
    """Runs every check on the findings of a replay.

    If the errors are not finite, or no action dimension varies, the verdict is no-go and the errors are not checked.
    """
    checks = [_check_unseen(findings), _check_evidence(findings)]
    if not findings.is_finite:
        sentence = "Some of the policy's actions or errors are not numbers (NaN or infinite), so it cannot be judged."
        return Verdict([Check(False, sentence), *checks], [OPEN_LOOP])
    if "policy" not in findings.errors:
        sentence = "No action dimension varied in training, so there is nothing to judge the policy by."
        return Verdict([Check(False, sentence), *checks], [OPEN_LOOP])
    checks += [
        _check_gain(findings.errors),
        _check_wins(findings),
        _check_joints(findings.joints),
        _check_cameras(findings.errors),
    ]
    if findings.jitter:
        checks.append(_check_jitter(findings.jitter))
    return Verdict(checks, [*_cautions(findings), OPEN_LOOP])


def better_baseline(errors: Mapping[str, float]) -> str:
    """Returns the name of the baseline that has the lower error."""
    return min(BASELINES, key=errors.__getitem__)


def is_ignored(errors: Mapping[str, float], shuffled: str) -> bool:
    """Returns whether the error of the predictor `shuffled` is under `MIN_SHUFFLED_RATIO` times the policy's error.

    `shuffled` is a key of `errors`, such as "shuffled_images".
    """
    return errors[shuffled] < MIN_SHUFFLED_RATIO * errors["policy"]


def is_small(joint: Joint) -> bool:
    """Returns whether a joint's error is at most the fraction `SMALL_JOINT_ERROR` of its range."""
    return joint.error <= SMALL_JOINT_ERROR * joint.span


def is_far_off(joint: Joint) -> bool:
    """Returns whether a scored joint's error is over `MAX_JOINT_RATIO` times its baseline's, and fails `is_small`."""
    return joint.is_scored and joint.error > MAX_JOINT_RATIO * joint.baseline_error and not is_small(joint)


def compare(value: float, reference: float) -> str:
    """Returns words such as "22% below" or "3.1 times", which the name of the reference can follow."""
    if not (math.isfinite(value) and math.isfinite(reference)):
        return "not comparable with"
    if math.isclose(value, reference, rel_tol=0.005):
        return "the same as"
    if reference == 0:
        return "far above"
    ratio = value / reference
    return f"{ratio:.1f} times" if ratio >= 2 else f"{abs(ratio - 1):.0%} {'below' if ratio < 1 else 'above'}"


def list_warnings(errors: Mapping[str, float]) -> list[str]:
    """Returns a warning if the policy ignores its cameras, and one if it does no better than holding still."""
    found = []
    if errors and is_ignored(errors, "shuffled_images"):
        found.append("the policy ignores its cameras: it does nearly as well with another moment's pictures")
    if errors and errors["holding_still"] <= errors["policy"]:
        found.append("the policy predicts these actions no better than holding still would")
    return found


def _check_unseen(findings: Findings) -> Check:
    if not findings.trained_episodes:
        return Check(True, "As far as the run records, the policy was trained on none of the replayed episodes.")
    return Check(
        False,
        f"The policy was trained on {findings.trained_episodes} of the replayed episodes, and may only remember "
        "them: replay episodes that it has not seen.",
    )


def _check_evidence(findings: Findings) -> Check:
    episodes = len(findings.episode_errors)
    amount = f"{findings.origins:,} frames of {episodes} episode{'s' * (episodes != 1)}"
    if episodes >= MIN_EPISODES and findings.origins >= MIN_ORIGINS:
        return Check(True, f"There is enough to judge by: {amount}.")
    return Check(
        False,
        f"There is too little evidence: {amount}. Replay at least {MIN_EPISODES} episodes and {MIN_ORIGINS} "
        "frames in which the robot moves.",
    )


def _check_gain(errors: Mapping[str, float]) -> Check:
    baseline = better_baseline(errors)
    fact = f"The policy's error is {compare(errors['policy'], errors[baseline])} that of {BASELINE_WORDS[baseline]}"
    if errors["policy"] < (1 - MIN_GAIN) * errors[baseline]:
        return Check(True, f"{fact}, the best simple baseline here.")
    return Check(False, f"{fact}, and must be at least {MIN_GAIN:.0%} below it: train longer, or record more.")


def _check_wins(findings: Findings) -> Check:
    baseline = better_baseline(findings.errors)
    episodes = len(findings.episode_errors)
    wins = sum(errors["policy"] < errors[baseline] for errors in findings.episode_errors.values())
    needed = math.ceil(MIN_WINS * episodes)
    fact = f"The policy beats {BASELINE_WORDS[baseline]} in {wins} of {episodes} episode{'s' * (episodes != 1)}"
    return Check(True, f"{fact}.") if wins >= needed else Check(False, f"{fact}, and must do so in at least {needed}.")


def _check_joints(joints: list[Joint]) -> Check:
    names = [joint.name for joint in joints if is_far_off(joint)]
    if not names:
        return Check(True, "No single joint is far worse than its baseline.")
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    return Check(
        False,
        f"The error is over {MAX_JOINT_RATIO:g} times the baseline's, and over {SMALL_JOINT_ERROR:.0%} of the "
        f"joint's range, for {listed}.",
    )


def _check_cameras(errors: Mapping[str, float]) -> Check:
    change = compare(errors["shuffled_images"], errors["policy"])
    fact = f"with another moment's pictures, its error is {change} that with the right ones"
    if is_ignored(errors, "shuffled_images"):
        return Check(
            False, f"The policy ignores its cameras: {fact}, and must be at least {MIN_SHUFFLED_RATIO - 1:.0%} above."
        )
    return Check(True, f"The policy uses its cameras: {fact}.")


def _check_jitter(jitter: Mapping[str, float]) -> Check:
    fact = f"their jitter is {compare(jitter['policy'], jitter['demonstrations'])} the demonstrations'"
    if jitter["policy"] <= MAX_JITTER_RATIO * jitter["demonstrations"]:
        return Check(True, f"The policy's commands are smooth enough: {fact}.")
    if jitter["policy"] <= SMALL_JITTER:
        return Check(
            True, f"The policy's commands are smooth enough: they jitter by under {SMALL_JITTER / 2:.2%} of the range."
        )
    return Check(False, f"The policy's commands shake: {fact}, and must be at most {MAX_JITTER_RATIO:g} times.")


def _cautions(findings: Findings) -> list[str]:
    found = []
    if is_ignored(findings.errors, "shuffled_state"):
        found.append("The policy ignores the robot's state. That is harmless only if the pictures show all it needs.")
    if "shuffled_instruction" not in findings.errors:
        found.append("Instruction following could not be tested, because every episode has the same instruction.")
    elif is_ignored(findings.errors, "shuffled_instruction"):
        found.append("The policy ignores its instruction. That is harmless only if the scene alone says what to do.")
    if not findings.jitter:
        found.append("Jitter could not be measured: it needs chunks of 3 actions, and a joint that is not a gripper.")
    return found
