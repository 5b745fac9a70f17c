"""The schema of all settings. The defaults here are those of the `paper` preset.

The docstring under a field is that setting's description in `objdream settings` and in the manual. A setting that names
a pretrained model takes `repo`, `repo@revision` or a folder.
"""

from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError

Count = Annotated[int, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]  # a probability, or another number from 0 to 1
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Pixels = Annotated[int, Field(gt=0, le=1024, multiple_of=32)]
_CommaSeparated = BeforeValidator(lambda v: [name.strip() for name in v.split(",")] if isinstance(v, str) else v)
Names = Annotated[tuple[str, ...], _CommaSeparated]

Orientation = Literal["upright", "upside_down", "mirrored", "rotated"]
# What an action dimension commands. To hold the robot still, a target or a gripper command is repeated, and a delta or
# a velocity is set to zero.
Kind = Literal["target", "delta", "velocity", "gripper", "unknown"]
_Dimensions = Annotated[tuple[int | str, ...], BeforeValidator(lambda v: [v] if isinstance(v, int | str) else v)]

ROBOT_SLOTS = 2  # the number of object slots that are reserved for grippers
FROZEN_MODELS = ("encoder.backbone", "encoder.reference", "encoder.text")  # the settings that name frozen models
QUANTISED = ("fp8", "int8")
# These settings can still be changed after a policy has been trained.
LOCAL_SETTINGS = ("device", "precision", "compile", "interlocks", "annotate")
WRONG_TRUTH_VALUE = "wrong_truth_value"  # the type of the validation error for true or false in place of a number


class Strict(BaseModel):
    """A base class for immutable pydantic models that refuse unknown keys, NaN, infinity, and booleans as numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_values_for_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        # Without this check, pydantic would read true as 1, also inside a list.
        items = value if isinstance(value, list | tuple) else [value]
        truth = next((item for item in items if isinstance(item, bool)), None)
        if truth is None:
            return value
        types = _plain_types(cls.model_fields[str(info.field_name)].annotation)
        if types & {int, float} and bool not in types:
            wanted = "must be a number, but it is" if truth is value else "must hold numbers, but it holds"
            raise PydanticCustomError(WRONG_TRUTH_VALUE, f"{wanted} {str(truth).lower()}")
        return value


def _plain_types(annotation: Any) -> set[Any]:
    """Returns the types that an annotation is made of, such as `int` and `NoneType` for `Count | None`."""
    parts = get_args(annotation)
    if get_origin(annotation) is Annotated:
        parts = parts[:1]
    return set().union(*map(_plain_types, parts)) if parts else {annotation}


class Gripper(Strict):
    """The action values that open and close a gripper (`data.gripper`)."""

    open: float
    """The action value that opens the gripper."""
    closed: float
    """The action value that closes the gripper."""
    dimensions: tuple[int, ...] = (-1,)
    """The action dimensions that drive grippers, counted from 0. The last is -1."""

    @model_validator(mode="after")
    def _open_is_not_closed(self) -> Self:
        if self.open == self.closed:
            raise ValueError("open and closed must differ")
        return self


class DimensionSetting(Strict):
    """An entry of `data.dimensions`, which describes some dimensions and overrides what ObjDream measures about
    them."""

    action: _Dimensions = ()
    """The action dimensions that this entry describes, each by its index or its name."""
    state: _Dimensions = ()
    """The state dimensions that this entry describes, each by its index or its name."""
    kind: Kind | None = None
    """What these action dimensions command. If unset, it is measured."""
    unit: str | None = None
    """The unit of these dimensions, such as `rad`, `deg`, `m` or `mm`. If unset, it is measured."""
    period: NonNegative | None = None
    """The period after which these angles wrap around, such as 360 for degrees. With 0 they never wrap. If unset, it is
    measured."""
    quaternion: bool | None = None
    """Whether these four dimensions are a unit quaternion, so that q and -q are the same rotation. If unset, it is
    measured."""


class DataConfig(Strict):
    """The `data` settings, which say how datasets are read."""

    camera: str | None = None
    """The external view, in which objects are annotated and encoded. If unset, it is the format's external camera, or
    else the only camera that is not named as a wrist camera."""
    cameras: Names = ()
    """The views that the policy sees, which must include the external one. If empty, it sees all of them."""
    action: Names = ()
    """The columns that make up the action. If empty, the format's usual columns are used, such as `action`."""
    state: Names = ()
    """The columns that make up the state. If empty, the format's usual columns are used, such as
    `observation.state`."""
    action_shift: Annotated[int, Field(ge=0, le=100)] = 0
    """Each action is taken from this many rows later, for a recording whose actions were stored late."""
    video_timing: Literal["timestamps", "in_order"] = "timestamps"
    """How rows are matched with frames when a video has more or fewer frames than the episode has rows. `timestamps`
    matches them by time. `in_order` takes the frames in order, and ignores spare frames at the end."""
    rotation_tags: bool = True
    """Whether a video is rotated as its header says, as a video player would rotate it."""
    orientation: Orientation | None = None
    """The orientation of the stored images. `rotated` means by 180 degrees. If unset, the dataset's format decides."""
    bgr: bool | None = None
    """Whether the stored pictures have red and blue swapped. If unset, the dataset's format decides."""
    gripper: Gripper | None = None
    """The action values that open and close the gripper, as in `{open: 1, closed: 0, dimensions: [-1]}`. If unset, the
    dataset's format decides."""
    deltas: tuple[int, ...] | None = None
    """The action dimensions that are deltas (movements from the current position), counted from 0. All others are then
    targets, grippers or, if their names say so, velocities. If unset, each dimension's kind is measured."""
    dimensions: tuple[DimensionSetting, ...] = ()
    """Each entry gives the kind, unit or period of some dimensions, or marks them as a quaternion, where the
    measurement is wrong or missing, as in `[{action: [0, 1], kind: delta, unit: m}]`."""
    instruction: str | None = None
    """The instruction to use for episodes whose recorded instruction is blank or a placeholder."""
    fps: Annotated[float, Field(gt=0, le=1000)] | None = None
    """The control rate in steps a second, where the files give none or a wrong one. Nothing is resampled."""
    robot: str | None = None
    """The robot's name, in place of the one in the files. With it, you can train on several datasets that give the
    same robot different names. `LIBERO` means that simulator's robot."""
    pause_s: Positive = 1.0
    """Training skips any pause that lasts more than this many seconds, because a policy cannot time a wait."""
    cache_gb: NonNegative = 50
    """The most gigabytes of uncompressed pixels in each of the two frame caches.

    A cache that would be larger holds JPEGs
    instead, which can still exceed this size."""


class AnnotateConfig(Strict):
    """The `annotate` settings, which say how objects are found and tracked."""

    parser: str = "Qwen/Qwen3-VL-8B-Instruct"
    """The vision-language model (VLM) that finds the phrases that name objects in an instruction."""
    detector: str = "IDEA-Research/grounding-dino-base"
    """The Grounding DINO model that finds a box for each phrase."""
    detector_threshold: Fraction = 0.3
    """The lowest score of the detector at which a phrase counts as found."""
    by_example: bool = True
    """Whether an object that has a box in some episodes is searched for in the others, by its appearance."""
    matcher: str = "facebook/dinov2-small"
    """The DINOv2 model whose features find an object from its box in another episode."""
    tracker: str = "facebook/sam2.1-hiera-small"
    """The SAM2 model that propagates masks. An original `.pt` checkpoint runs through the `sam2` package."""
    tracker_size: Pixels = 224
    """The side, in pixels, to which the window that follows each object is resized."""
    memory_frames: Annotated[int, Field(ge=1, le=6)] = 3
    """How many recent frames the tracker remembers beside the prompted one."""
    growth_penalty: NonNegative = 1.0
    """How strongly the tracker avoids a mask that has suddenly grown. With 0 it chooses as SAM2 does."""
    tracked_episodes: Count | None = None
    """Masks are propagated through only this many episodes, and the others get a mask where they have a box. If unset,
    `tracked_frames` decides."""
    tracked_frames: Count | None = None
    """Masks are propagated through as many episodes as have about this many frames together, and through at least one.
    If this and `tracked_episodes` are unset, all episodes are tracked."""
    masked_episodes: Count | None = None
    """Only this many of the episodes that are not tracked get a mask where they have a box, and the others keep only
    their phrases. If unset, all get one."""


class EncoderConfig(Strict):
    """The `encoder` settings, which define the object encoder."""

    backbone: str = "facebook/sam2.1-hiera-small"
    """The SAM2 model whose frozen image backbone gives the object encoder its features."""
    backbone_stages: Annotated[int, Field(ge=2, le=4)] = 3
    """How many of the backbone's four stages run."""
    image_size: Pixels = 256
    """The side, in pixels, to which the external view is resized for the backbone."""
    reference: str = "facebook/dinov2-base"
    """The DINOv2 model that gives each object's visual identity reference."""
    reference_size: Annotated[int, Field(gt=0, le=1036, multiple_of=14)] = 224
    """The side, in pixels, of the pictures that the DINOv2 model gets."""
    text: str = "timm/vit_large_patch14_clip_224.openai"
    """The model that embeds each phrase. It is an open_clip model or a sentence embedding model."""
    width: Annotated[int, Field(gt=0, multiple_of=32)] = 256
    """The width of a slot, which is the vector that stands for one object."""
    spatial_layers: Count = 3
    """The number of layers of self-attention and cross-attention within a frame."""
    temporal_layers: Count = 2
    """The number of layers of causal attention across frames."""
    window: Annotated[int, Field(ge=2, le=64)] = 4
    """The number of frames that the encoder sees (T in the paper)."""
    slots: Annotated[int, Field(gt=ROBOT_SLOTS, le=64)] = 8
    """The number of slots (N_s in the paper). The last two are for grippers, and the others for objects."""
    mask_feedback: bool = True
    """Whether a slot also gets the features under its predicted mask, and that mask's confidence."""


class VlmConfig(Strict):
    """The `vlm` settings, which define the policy's vision-language model and its prompt."""

    model: str = "Qwen/Qwen3-VL-4B-Instruct"
    """The policy's vision-language model (VLM), which is a Qwen3-VL or SmolVLM2 model, or one that a plug-in adds.

    If `vlm.architecture` is set,
    only this model's tokenizer is used."""
    architecture: dict[str, Any] | None = None
    """A transformers config, from which the VLM is built and trained from scratch. If unset, it starts from the weights
    of `vlm.model`."""
    layers: Count | None = None
    """Only this many of the language model's first layers are kept. The action expert has a block for each. If unset,
    all are kept."""
    image_tower: Literal["trained", "frozen", "sam2"] = "trained"
    """The model that encodes the camera views. `trained` and `frozen` use the VLM's vision tower, and train or freeze
    it. `sam2` uses the frozen model of `encoder.backbone` instead."""
    train_embeddings: bool = True
    """Whether the word embeddings are trained. They are most of a small VLM's parameters, and a few instructions use
    only a few of them."""
    image_size: Pixels = 256
    """The side, in pixels, to which every view is resized for the VLM."""
    instruction_tokens: Annotated[int, Field(gt=0, le=1024)] = 64
    """The most tokens that an instruction may have, counting those of `vlm.opening`. A longer one is refused."""
    opening: str = "<|im_start|>user\n"
    """The text before the instruction in the VLM's prompt."""
    joined_opening: bool = True
    """Whether `vlm.opening` and the instruction are tokenised as one text, as a chat template has them."""
    before_image: str = "<|vision_start|>"
    """The text before each view in the VLM's prompt."""
    after_image: str = "<|vision_end|>"
    """The text after each view in the VLM's prompt."""
    action_prompt: str = "<|im_end|>\n<|im_start|>assistant\n"
    """The text after the object tokens in the VLM's prompt."""


class PolicyConfig(Strict):
    """The `policy` settings, which define the actions, the action expert, the object tokens and the dynamics module."""

    horizon: Annotated[int, Field(gt=0, le=1024)] | None = None
    """The number of actions in a chunk (H_a in the paper). If unset, it follows from `policy.horizon_s`."""
    horizon_s: Annotated[float, Field(gt=0, le=10)] | None = None
    """The length of a chunk in seconds, where `policy.horizon` is unset. If both are unset, a chunk lasts one second,
    or half of a typical demonstration if that is shorter."""
    relative_actions: bool | Literal["joints"] | None = None
    """Whether joint targets are learnt as offsets from the state, and deltas as running sums. If unset, this is done
    whenever the data has joint targets or deltas. `joints` leaves deltas unchanged, and normalises the offsets of all
    steps with one scale."""
    prediction: Literal["action", "velocity"] = "action"
    """What the action expert's last layer predicts. `action` is the clean action, from which the flow's velocity is
    computed. `velocity` is that velocity itself."""
    noise_scale: Fraction = 0.25
    """The standard deviation of the noise that inference starts from. A smaller value gives more typical actions."""
    geometry_features: Literal["relative", "fourier"] = "relative"
    """How an object's geometry enters its token. `relative` adds its offsets from the grippers, and `fourier` uses
    Fourier features."""
    state_motion: bool = True
    """Whether the state token also gets the state's change since the last call, which tells how the robot is moving."""
    contextual_gate: bool = True
    """Whether the importance gate reads the instruction, state and scene, and learns which objects are handled."""
    predicts_done: bool = True
    """Whether the policy also says when its task is finished."""
    flow_steps: Count = 4
    """The number of Euler steps from noise to actions at inference."""
    expert_width: Annotated[int, Field(gt=0, multiple_of=8)] = 1024
    """The width of the action expert, which has one block for each VLM layer."""
    expert_heads: Count = 16
    """The number of attention heads in the action expert. It must divide `policy.expert_width`."""
    object_width: Count = 512
    """The inner width of the object projections and the dynamics module."""
    routing_width: Count = 128
    """The width at which routing matches a token with an object's identity."""
    eta_max: Positive = 2.0
    """The largest strength of the attention bias that routing adds (eta_max in the paper)."""
    future_steps: Count = 8
    """The number of future moments that the dynamics module predicts, spread over a chunk (H_f in the paper)."""
    gamma: NonNegative = 1.0
    """The scale of the action's residual in the dynamics module (gamma in the paper)."""
    mask_size: Count = 32
    """The side, in cells, of the masks that the dynamics module predicts."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.expert_width % self.expert_heads:
            raise ValueError(f"expert_heads ({self.expert_heads}) must divide expert_width ({self.expert_width})")
        return self


class Components(Strict):
    """The `components` settings, which turn parts of the method off for ablations."""

    object_interface: bool = True
    """Whether the policy uses objects at all. Without them it is the backbone baseline, with no encoder and no object
    tokens."""
    factorized_injection: bool = True
    """Whether an object's identity and state are projected separately. Otherwise one projection takes both."""
    routing: bool = True
    """Whether the VLM's attention gets the identity-guided bias."""
    relation: bool = True
    """Whether the policy has the relation token, the prospective tokens and the gate loss."""
    dynamics: bool = True
    """Whether training has the future loss and the proposal loss. The current-state loss stays in either case."""


class AugmentConfig(Strict):
    """The strengths of the image augmentations (`stage1.augment` and `stage2.augment`)."""

    crop: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The largest fraction of a side that a random crop removes."""
    colour: Fraction = 0.2
    """The largest relative change of brightness, contrast and saturation."""
    noise: Fraction = 0.02
    """The largest standard deviation of pixel noise, where white is 1."""
    camera: Annotated[float, Field(ge=0, le=0.5)] = 0
    """The largest fraction of a side by which the external view is also zoomed out. The view is shifted by up to half
    of this fraction."""
    tint: Fraction = 0.15
    """The largest relative change of each of red, green and blue."""
    blur: Fraction = 0.8
    """The largest weight of a blurred copy, which is mixed into half of the pictures."""
    overlay: Fraction = 0.3
    """The largest weight of a random pattern, which is laid over half of the pictures."""


class RegulariseConfig(Strict):
    """The dropout and noise that keep a policy from memorising its demonstrations (`stage2.regularise`)."""

    views: Fraction = 0.5
    """The probability that a view is left out of a sample."""
    appearance: Fraction = 0.5
    """The probability that the slots' appearance is left out of a sample."""
    identity: Fraction = 0.5
    """The probability that the slots' visual references are left out of a sample."""
    motion: Fraction = 0.5
    """The probability that the state's change is left out of a sample, so that a policy does not learn merely to
    continue its last movement."""
    words: Fraction = 0.5
    """The probability that an instruction loses some tokens and gains random ones."""
    gripper: Fraction = 0.05
    """The probability that the grippers' slots are marked as hidden, as they are when outside the picture."""
    displacement: Fraction = 0.4
    """The probability that an empty gripper is moved off its path, with actions that bring it back. It has an effect
    only with relative actions and one gripper, whose position in the picture follows from the state."""
    feature_noise: NonNegative = 0.5
    """The standard deviation of noise on appearance and on frozen image features, relative to the root mean square
    of those features."""
    geometry_noise: Fraction = 0.003
    """The standard deviation of noise on each object's position and size, as a fraction of the picture."""
    state_noise: NonNegative = 0.06
    """The standard deviation of noise on the normalised state, whose usual range is from -1 to 1."""
    camera: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """The largest zoom, rotation and shift applied to all objects' geometry together, as if the camera had moved. If
    unset, it is 0.05 where a gripper is visible in over 80% of its annotated frames, and otherwise 0."""


class TrainingConfig(Strict):
    """The `training` settings, which apply to all three stages."""

    start_from: str | None = None
    """A trained run whose weights this one starts from, which `train --from` sets. Its robot can have other numbers of
    action and state dimensions."""
    held_out: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """The fraction of episodes that is kept for validation, up to 50 episodes. If unset, it is a tenth, and at least
    one episode where there are five or more."""
    sharding: bool | None = None
    """Whether several processes shard the model with FSDP2, in place of DDP. If unset, they do only where memory needs
    it."""
    optimiser_bits: Literal[8, 32] | None = None
    """The bits in each number of AdamW's state. If unset, it is 32, or 8 where a GPU's memory needs it."""
    checkpoint_s: NonNegative | None = None
    """The number of seconds between checkpoints. If unset, it is 30, or more if saving would take over 3% of the
    time."""
    loggers: Annotated[tuple[Literal["tensorboard", "wandb"], ...], _CommaSeparated] = ("tensorboard",)
    """Where losses and pictures are logged, beside the JSON lines in the run's `logs` folder."""


class StageConfig(Strict):
    """The settings that every training stage has: its length, batch size and optimiser."""

    steps: Count | None = None
    """The number of optimiser steps. If unset, it follows from `epochs`, within `least_steps` and `most_steps`."""
    epochs: Positive = 10
    """The number of passes over the training frames, which gives the stage's length if `steps` and `hours` are
    unset."""
    least_steps: Count = 1000
    """The lower limit on the number of steps that `epochs` gives. It does not limit `steps` or `hours`."""
    most_steps: Count = 30_000
    """The upper limit on the number of steps that `epochs` gives. It does not limit `steps` or `hours`."""
    hours: Positive | None = None
    """If set, the stage lasts this many hours, including loading and caching, and `steps` is not used. Stages that are
    trained by one command pool their hours."""
    batch_size: Count | None = None
    """The number of samples in a step, over all processes. If unset, it is 16 for each process that begins the
    stage."""
    learning_rate: Positive = 1e-4
    """The peak learning rate, which is reached after the warm-up and then falls along a cosine."""
    learning_rate_steps: Count | None = None
    """The number of steps that the learning rates are tuned for. A stage that is n times longer divides them by the
    square root of n. If unset, they are never lowered."""
    averaging: bool = False
    """Whether a running average of the weights is validated and saved, in place of the latest weights. The average
    takes the memory of one more copy of the weights."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.0625
    """The fraction of the stage over which the learning rate rises to its peak."""
    optimiser: Literal["adamw", "muon"] = "adamw"
    """The optimiser. With `muon`, the linear layers that start from random weights take orthogonalised updates, and
    AdamW trains the rest."""
    weight_decay: NonNegative = 1e-8
    """The weight decay, which is decoupled from the gradient as in AdamW."""


class CachingStageConfig(StageConfig):
    """The settings of a stage that caches frames before it trains, as stages 1 and 2 do."""

    frame_stride: Count | None = None
    """The stage caches, and trains on, one frame in this many. If unset, it uses every frame, unless the stage is too
    short to train on them all."""
    samples_per_frame: Positive = 1
    """The fewest samples that the stage must draw for each frame that it caches, when it chooses `frame_stride`."""


class Stage1Config(CachingStageConfig):
    """The `stage1` settings, for training the object encoder."""

    batch_size: Count | None = 64
    """The number of windows of frames in a step, over all processes. If unset, it is 16 for each process that begins
    the stage."""
    learning_rate: Positive = 3e-4
    """The object encoder's peak learning rate, which is reached after the warm-up and then falls along a cosine."""
    augment: AugmentConfig = AugmentConfig(crop=0.25, camera=0.15)
    """How the pictures that the object encoder trains on are augmented."""
    background_share: Fraction = 0.5
    """The probability that a window's background, outside the masks, is replaced."""
    pasted_share: Fraction = 0.8
    """The probability that objects from other episodes are pasted into a window."""
    erased_share: Fraction = 0.2
    """The probability that an object is erased from a window."""
    blank_share: Fraction = 0.03
    """The probability that a window ends in blank frames."""
    absent_share: Fraction = 0.5
    """The probability that a window's phrases also name objects that are not in the dataset."""
    reuse: Count = 1
    """How many times a window is trained on, on average, for each pass through the frozen backbone."""
    mask_weight: NonNegative = 1.0
    """The weight of the mask loss (lambda_mask in the paper)."""
    geometry_weight: NonNegative = 2.0
    """The weight of the geometry loss (lambda_geo in the paper)."""
    visibility_weight: NonNegative = 0.5
    """The weight of the visibility loss (lambda_vis in the paper)."""
    region_text_weight: NonNegative = 0.1
    """The weight of the loss that contrasts regions with their phrases (lambda_rt in the paper)."""


class Stage3Config(StageConfig):
    """The `stage3` settings, for training the action expert alone."""

    epochs: Positive = 5
    """The number of passes over the training frames, which gives the stage's length if `steps` and `hours` are
    unset."""
    most_steps: Count = 10_000
    """The upper limit on the number of steps that `epochs` gives. It does not limit `steps` or `hours`."""
    learning_rate: Positive = 5e-5
    """The action expert's peak learning rate, which is reached after the warm-up and then falls along a cosine."""
    noise_draws: Count = 16
    """The number of flow-matching draws for each sample. They share one pass of the VLM."""
    micro_batch: Count | None = None
    """The number of samples in one pass of one process. The passes' gradients add up to a step. If unset, it is as many
    as fit in memory."""


class Stage2Config(Stage3Config, CachingStageConfig):
    """The `stage2` settings, for training the policy. They include all the fields that stage 3 has."""

    epochs: Positive = 40
    """The number of passes over the training frames, which gives the stage's length if `steps` and `hours` are
    unset."""
    most_steps: Count = 80_000
    """The upper limit on the number of steps that `epochs` gives. It does not limit `steps` or `hours`."""
    learning_rate: Positive = 1e-4
    """The peak learning rate of all weights except the VLM's. It is reached after the warm-up, and then falls along a
    cosine."""
    noise_draws: Count = 4
    """The number of flow-matching draws for each sample. They share one pass of the VLM."""
    vlm_learning_rate: Positive = 1e-5
    """The peak learning rate of the VLM's weights. LoRA weights use `stage2.learning_rate` instead."""
    lora_rank: Annotated[int, Field(ge=0, le=1024)] | None = None
    """The rank of the LoRA through which the VLM is trained. With 0 it is trained in full. If unset, it is 0, or 32
    where a GPU's memory needs it."""
    checkpointing: bool | None = None
    """Whether the VLM's activations are recomputed in the backward pass (gradient checkpointing). If unset, they are
    recomputed only if memory is short."""
    augment: AugmentConfig = AugmentConfig(crop=0.05)
    """How the pictures that the policy trains on are augmented. Stage 3 uses these settings too."""
    augmentations: Count | None = 4
    """The number of fixed augmentations of each episode for which the frozen models' outputs are cached. If unset, it
    is from 1 to 4, and more for a smaller dataset."""
    regularise: RegulariseConfig = RegulariseConfig()
    """The dropout and noise that keep a policy from learning its demonstrations by heart."""
    single_frame_share: Fraction = 0.15
    """The probability that a sample is a one-frame episode, which has no history."""
    usual_stride_share: Fraction = 0.75
    """The probability that the frames in a sample's history are one replanning interval apart, as at inference, so that
    the history shows the robot's speed."""
    committed_share: Fraction = 0
    """The probability that a flow-matching draw is given the first actions of its chunk, as if they were already being
    executed. With 0, a rollout splices chunks instead."""
    flow_time_power: Positive = 3
    """The flow-matching time is a uniform random number raised to this power. A higher power gives more early times, at
    which the actions are noisiest and the model learns most."""
    demonstrated_share: Fraction = 0.2
    """The fraction of the stage, from its start, in which demonstrated actions condition the dynamics module."""
    action_weight: NonNegative = 10.0
    """The weight of the action loss (w_act in the paper)."""
    geometry_weight: NonNegative = 1.0
    """The weight of geometry in the current-state and future losses (L_cur and L_fut in the paper), in which visibility
    and masks have a weight of 1."""


class InterlocksConfig(Strict):
    """The `interlocks` settings, which choose the faults on which a policy holds the robot still."""

    cameras: bool = True
    """Whether the robot is held still when a camera is blank or frozen."""
    wiring: bool = True
    """Whether the robot is held still when cameras are swapped, flipped or in BGR."""
    state: bool = True
    """Whether the robot is held still when its state is frozen, is far out of range or does not follow the commands."""
    objects: bool = True
    """Whether the robot is held still when a named object was never in training, or has been out of sight for too
    long."""


class Config(Strict):
    """All the settings of a run."""

    preset: Literal["tiny", "small", "paper"] = "paper"
    """The preset that gives every other setting its default. If none is given, a run takes the largest that the machine
    can train."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The seed of the initial weights, the samples and the noise in training."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """Where models run. It is `cpu`, `cuda`, `cuda:N` or `auto`, which takes a GPU if there is one."""
    precision: Literal["auto", "float32", "bfloat16", "fp8", "int8"] = "auto"
    """The number format that models compute in. `auto` is bfloat16 where the processor has instructions for it, and
    otherwise float32. `fp8` and `int8` are only for running a trained policy."""
    compile: bool | None = None
    """Whether to use torch.compile, which needs a C++ compiler on a CPU. If unset, it is used on a GPU and for int8."""
    interlocks: InterlocksConfig = InterlocksConfig()
    """These settings choose the faults on which a policy holds the robot still."""
    data: DataConfig = DataConfig()
    """These settings say how datasets are read, where the datasets' metadata is missing or wrong."""
    annotate: AnnotateConfig = AnnotateConfig()
    """These settings choose how objects are found and tracked in the demonstrations."""
    encoder: EncoderConfig = EncoderConfig()
    """These settings define the object encoder, which turns the external view into a slot for each object."""
    vlm: VlmConfig = VlmConfig()
    """These settings define the policy's vision-language model (VLM) and its prompt."""
    policy: PolicyConfig = PolicyConfig()
    """These settings define the actions, the action expert, the object tokens and the dynamics module."""
    components: Components = Components()
    """These settings turn parts of the method off, for ablations."""
    training: TrainingConfig = TrainingConfig()
    """These settings apply to all three stages of training."""
    stage1: Stage1Config = Stage1Config()
    """Stage 1 trains the object encoder."""
    stage2: Stage2Config = Stage2Config()
    """Stage 2 trains the policy, with the object encoder frozen."""
    stage3: Stage3Config = Stage3Config()
    """Stage 3 trains the action expert alone, with the rest of the policy frozen."""


def policy_models(config: Config) -> list[str]:
    """Returns the dotted keys of the settings that name the pretrained models which a policy needs."""
    if config.components.object_interface:
        return ["vlm.model", *FROZEN_MODELS]
    return ["vlm.model", "encoder.backbone"] if config.vlm.image_tower == "sam2" else ["vlm.model"]
