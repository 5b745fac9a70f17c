"""Every setting, with the `paper` preset's values as defaults. A model is `repo`, `repo@revision` or a folder."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

Count = Annotated[int, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Pixels = Annotated[int, Field(gt=0, le=1024, multiple_of=32)]
_Listed = BeforeValidator(lambda v: [name.strip() for name in v.split(",")] if isinstance(v, str) else v)
Names = Annotated[tuple[str, ...], _Listed]

Orientation = Literal["upright", "upside_down", "mirrored", "rotated"]
# Repeating a target or a gripper's command holds the robot still, and so does a delta or a velocity of zero.
Kind = Literal["target", "delta", "velocity", "gripper", "unknown"]
_Dimensions = Annotated[tuple[int | str, ...], BeforeValidator(lambda v: [v] if isinstance(v, int | str) else v)]

ROBOT_SLOTS = 2
FROZEN_MODELS = ("encoder.backbone", "encoder.reference", "encoder.text")  # the settings that name them
QUANTISED = ("fp8", "int8")
LOCAL_SETTINGS = ("device", "precision", "compile", "interlocks", "annotate")  # a trained policy leaves these open


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_values_for_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        # YAML reads `yes` and `on` as true, which pydantic would take for 1.
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("this is not a switch")
        return value


class Gripper(Strict):
    open: float
    closed: float
    dimensions: tuple[int, ...] = (-1,)

    @model_validator(mode="after")
    def _open_is_not_closed(self) -> Self:
        if self.open == self.closed:
            raise ValueError("open and closed must differ")
        return self


class DimensionSetting(Strict):
    """What some dimensions are, in place of what is measured. Each is named by its index or its name."""

    action: _Dimensions = ()
    state: _Dimensions = ()
    kind: Kind | None = None
    """Of an action dimension."""
    unit: str | None = None
    """Such as `rad`, `deg`, `m` or `mm`."""
    period: Weight | None = None
    """The turn after which an angle wraps round. With 0 it never does."""
    quaternion: bool | None = None
    """Whether these four dimensions are a unit quaternion, whose sign means nothing."""


class DataConfig(Strict):
    camera: str | None = None
    """The external view, in which objects are annotated and encoded. Found by its name if unset."""
    cameras: Names = ()
    """The views that the policy sees. All of them if empty."""
    action: Names = ()
    """The columns that make up the action, where none is named `action`."""
    state: Names = ()
    """The columns that make up the state, where none is named `observation.state`."""
    action_shift: Annotated[int, Field(ge=0, le=100)] = 0
    """Take each action from so many rows later, in a recording whose actions were stored late."""
    video_timing: Literal["timestamps", "in_order"] = "timestamps"
    """How rows find their frames in a video that has another number of them. `in_order` ignores spare last frames."""
    rotation_tags: bool = True
    """Whether a video is turned as its header says, as a player does."""
    orientation: Orientation | None = None
    """How the stored pictures lie, where the format does not say. `rotated` is by 180 degrees."""
    bgr: bool | None = None
    """Whether the stored pictures have red and blue swapped, where the format does not say."""
    gripper: Gripper | None = None
    """The action values that open and close it, and their dimensions, where the format does not say."""
    deltas: tuple[int, ...] | None = None
    """The action dimensions that are movements. All others are then targets, grippers or named velocities."""
    dimensions: tuple[DimensionSetting, ...] = ()
    """The kind, unit or topology of single dimensions, where the measured one is wrong or unknown."""
    instruction: str | None = None
    """For episodes whose own is blank."""
    fps: Annotated[float, Field(gt=0, le=1000)] | None = None
    """The control rate, where the files give none or a wrong one. Nothing is resampled."""
    robot: str | None = None
    """Says that datasets which name their robots differently are of one robot. `LIBERO` is that simulator's."""
    pause_s: Positive = 1.0
    """Where the robot stands still for longer, training passes over it, as a policy cannot time a wait."""
    cache_gb: Weight = 50
    """Each of the two caches of frames is exact if it fits in this, and otherwise JPEG."""


class AnnotateConfig(Strict):
    parser: str = "Qwen/Qwen3-VL-8B-Instruct"
    """The VLM that finds object phrases in an instruction."""
    detector: str = "IDEA-Research/grounding-dino-base"
    """The Grounding DINO model."""
    detector_threshold: Share = 0.3
    """The lowest score at which a phrase counts as found."""
    tracker: str = "facebook/sam2.1-hiera-small"
    """The SAM2 model that propagates masks. An original `.pt` checkpoint runs through the `sam2` package."""
    tracker_size: Pixels = 224
    """The resolution of the window that follows each object."""
    memory_frames: Annotated[int, Field(ge=1, le=6)] = 3
    """How many recent frames the tracker remembers beside the prompted one."""
    growth_penalty: Weight = 1.0
    """How strongly the tracker avoids a mask that has suddenly grown. With 0 it chooses as SAM2 does."""
    tracked_episodes: Count | None = None
    """Propagate masks through only this many episodes. The others get a mask where they have a box."""
    masked_episodes: Count | None = None
    """Give even that mask to only this many episodes, beside the tracked ones. The others keep their phrases."""


class EncoderConfig(Strict):
    backbone: str = "facebook/sam2.1-hiera-small"
    """The SAM2 model whose frozen image backbone feeds the queries."""
    backbone_stages: Annotated[int, Field(ge=2, le=4)] = 3
    """How many of its four stages run."""
    image_size: Pixels = 256
    """The side to which the external view is resized."""
    reference: str = "facebook/dinov2-base"
    """The DINOv2 model that gives the visual identity reference."""
    reference_size: Annotated[int, Field(gt=0, le=1036, multiple_of=14)] = 224
    """Its resolution."""
    text: str = "timm/vit_large_patch14_clip_224.openai"
    """The phrase embedding: an open_clip model, or a sentence embedding model."""
    width: Annotated[int, Field(gt=0, multiple_of=32)] = 256
    """The width of a slot."""
    spatial_layers: Count = 3
    """Layers of self-attention and cross-attention within a frame."""
    temporal_layers: Count = 2
    """Layers of causal attention across frames."""
    window: Annotated[int, Field(ge=2, le=64)] = 4
    """T: the frames that the encoder sees."""
    slots: Annotated[int, Field(gt=ROBOT_SLOTS, le=64)] = 8
    """N_s. The last two are for grippers."""
    mask_feedback: bool = True
    """Whether a slot also gets the features under its predicted mask, and that mask's confidence."""


class VlmConfig(Strict):
    model: str = "Qwen/Qwen3-VL-4B-Instruct"
    """A Qwen3-VL or SmolVLM2 model. With `architecture`, only its tokenizer is used."""
    architecture: dict[str, Any] | None = None
    """A transformers config, to train the VLM from scratch."""
    layers: Count | None = None
    """Keep only so many of the language model's first layers. The action expert has a block for each."""
    image_tower: Literal["trained", "frozen", "sam2"] = "trained"
    """The VLM's own tower, trained or frozen, or in its place the frozen SAM2 model of `encoder.backbone`."""
    train_embeddings: bool = True
    """Whether the word embeddings are trained. They are most of a small VLM, and few instructions use few of them."""
    image_size: Pixels = 256
    """The side to which every view is resized."""
    instruction_tokens: Annotated[int, Field(gt=0, le=1024)] = 64
    """The longest instruction, with `opening`."""
    opening: str = "<|im_start|>user\n"
    """The text before the instruction."""
    joined_opening: bool = True
    """Whether `opening` and the instruction are tokenised as one text, as a chat template has them."""
    before_image: str = "<|vision_start|>"
    """The text before each view."""
    after_image: str = "<|vision_end|>"
    """The text after each view."""
    action_prompt: str = "<|im_end|>\n<|im_start|>assistant\n"
    """The text after the object block."""


class PolicyConfig(Strict):
    horizon: Annotated[int, Field(gt=0, le=1024)] | None = None
    """H_a: the actions in a chunk. Follows `horizon_s` if unset."""
    horizon_s: Annotated[float, Field(gt=0, le=10)] | None = None
    """The length of a chunk, in seconds. If unset, 1, or half of a typical demonstration if that is shorter."""
    relative_actions: bool | Literal["joints"] | None = None
    """Whether joint targets are learnt as offsets from the state, and deltas as running sums. If unset, wherever the
    data has either. `joints` leaves deltas as they are, and gives the offsets of all steps one scale."""
    prediction: Literal["action", "velocity"] = "action"
    """What the expert's last layer gives: the clean action, from which the velocity follows, or the velocity."""
    noise_scale: Share = 0.25
    """The standard deviation of the noise that inference starts from. Less gives more typical actions."""
    geometry_features: Literal["relative", "fourier"] = "relative"
    """How an object's geometry enters its token: with its offsets from the grippers, or as Fourier features."""
    state_motion: bool = True
    """Whether the state token also gets the state's change since the last call, which tells how the robot is moving."""
    contextual_gate: bool = True
    """Whether the importance gate reads the instruction, state and scene, and learns which objects are handled."""
    predicts_done: bool = True
    """Whether the policy also says when its task is finished."""
    flow_steps: Count = 4
    """Euler steps from noise to actions."""
    expert_width: Annotated[int, Field(gt=0, multiple_of=8)] = 1024
    """The width of the action expert, which has one block for each VLM layer."""
    expert_heads: Count = 16
    """Its attention heads."""
    object_width: Count = 512
    """The inner width of the object projections and the dynamics module."""
    routing_width: Count = 128
    """The width at which a query is matched with an identity."""
    eta_max: Positive = 2.0
    """The largest routing bias."""
    future_steps: Count = 8
    """H_f: the steps that the dynamics module predicts."""
    gamma: Weight = 1.0
    """The scale of the action's residual in the dynamics module."""
    mask_size: Count = 32
    """The side of the dynamics module's masks."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.expert_width % self.expert_heads:
            raise ValueError(f"expert_heads ({self.expert_heads}) must divide expert_width ({self.expert_width})")
        return self


class Components(Strict):
    object_interface: bool = True
    """Off: the backbone baseline, with no encoder and no object tokens."""
    factorized_injection: bool = True
    """Off: one projection of identity and state together."""
    routing: bool = True
    """Off: no identity-guided bias."""
    relation: bool = True
    """Off: no relation token, prospective tokens or gate loss."""
    dynamics: bool = True
    """Off: no future or proposal loss. The current-state loss stays."""


class AugmentConfig(Strict):
    crop: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The largest share of a side that a crop removes."""
    colour: Share = 0.2
    """The largest relative change of brightness, contrast and saturation."""
    noise: Share = 0.02
    """The largest standard deviation of pixel noise, where white is 1."""
    camera: Annotated[float, Field(ge=0, le=0.5)] = 0
    """The largest share of a side by which the external view also backs off; it slides by half that."""
    tint: Share = 0.15
    """The largest relative change of each of red, green and blue."""
    blur: Share = 0.8
    """The largest weight of a blurred copy, mixed into half the pictures."""
    overlay: Share = 0.3
    """The largest weight of a random pattern, laid over half the pictures."""


class RegulariseConfig(Strict):
    """What keeps a policy from telling its demonstrations apart, and replaying them."""

    views: Share = 0.5
    """The probability that a view is left out of a sample."""
    appearance: Share = 0.5
    """The probability that the slots' appearance is left out."""
    identity: Share = 0.5
    """The probability that the slots' visual references are left out."""
    motion: Share = 0.5
    """The probability that the state's change is left out, so that a policy does not merely keep going."""
    words: Share = 0.5
    """The probability that an instruction loses some tokens and gains random ones."""
    gripper: Share = 0.05
    """The probability that the grippers are hidden, as they are outside the picture."""
    displacement: Share = 0.4
    """The probability that an empty gripper is moved off its path, with actions that bring it back."""
    feature_noise: Weight = 0.5
    """The standard deviation of noise on appearance and on frozen image features, relative to their size."""
    geometry_noise: Share = 0.003
    """The standard deviation of noise on each object's position and size, as a fraction of the picture."""
    state_noise: Weight = 0.06
    """The standard deviation of noise on the state, whose usual range is 2."""
    camera: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """The largest zoom, turn and slide of all geometry together. If unset, 0.05 if a gripper is usually in view."""


class TrainingConfig(Strict):
    start_from: str | None = None
    """A trained run whose weights this one starts from. Its robot may have other action and state sizes."""
    held_out: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """The share of episodes kept for validation, at most 50. If unset, a tenth, and one from five episodes on."""
    sharding: bool | None = None
    """FSDP2 in place of DDP. If unset, only where memory needs it."""
    optimiser_bits: Literal[8, 32] | None = None
    """Of AdamW's state. If unset, 8 only where a GPU's memory needs it."""
    checkpoint_s: Weight | None = None
    """The time between checkpoints. If unset, 30, or more if saving would take over 3% of the time."""
    loggers: Annotated[tuple[Literal["tensorboard", "wandb"], ...], _Listed] = ("tensorboard",)
    """Where losses and pictures go, beside the JSON lines in the run's `logs`."""


class StageConfig(Strict):
    steps: Count | None = None
    """Optimiser steps. If unset, `epochs` of the dataset, but from `least_steps` to `most_steps`."""
    epochs: Positive = 10
    least_steps: Count = 1000
    most_steps: Count = 30_000
    hours: Positive | None = None
    """If set, the stage lasts this long in place of `steps`, its loading and caching included."""
    batch_size: Count | None = None
    """Samples in a step, over all processes. If unset, 16 for each of those that begin the stage."""
    learning_rate: Positive = 1e-4
    """The peak of the schedule."""
    learning_rate_steps: Count | None = None
    """The length that the rates are for. A longer stage lowers them by the square root of the ratio."""
    averaging: bool = False
    """Whether validation judges, and the stage keeps, a running average of the weights. It takes a copy of them."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.0625
    """The share of the stage over which the learning rate rises."""
    optimiser: Literal["adamw", "muon"] = "adamw"
    """With `muon`, the linear layers that start from random weights take orthogonalised updates."""
    weight_decay: Weight = 1e-8
    """Decoupled from the gradient, as in AdamW."""


class CachingStageConfig(StageConfig):
    frame_stride: Count | None = None
    """The stage caches, and trains on, one frame in so many. If unset, all, unless it is too short to use them."""
    samples_per_frame: Positive = 1
    """The fewest samples that the stage must draw for each frame that it caches, when it chooses `frame_stride`."""


class Stage1Config(CachingStageConfig):
    batch_size: Count | None = 64
    learning_rate: Positive = 3e-4
    augment: AugmentConfig = AugmentConfig(crop=0.25, camera=0.15)
    background_share: Share = 0.5
    """The share of windows whose background, outside the masks, is replaced."""
    pasted_share: Share = 0.8
    """The share of windows into which objects from other episodes are pasted."""
    erased_share: Share = 0.2
    """The share of windows from which an object is erased."""
    blank_share: Share = 0.03
    """The share of windows that end in blank frames."""
    absent_share: Share = 0.5
    """The share of windows that also ask for things that are not in the dataset."""
    reuse: Count = 1
    """How often a window is trained on for each pass through the frozen backbone."""
    mask_weight: Weight = 1.0
    """lambda_mask."""
    geometry_weight: Weight = 2.0
    """lambda_geo."""
    visibility_weight: Weight = 0.5
    """lambda_vis."""
    region_text_weight: Weight = 0.1
    """lambda_rt."""


class Stage3Config(StageConfig):
    epochs: Positive = 5
    most_steps: Count = 10_000
    learning_rate: Positive = 5e-5
    noise_draws: Count = 16
    """Flow-matching draws that share one pass of the VLM."""
    micro_batch: Count | None = None
    """Samples in one pass of one process, whose gradients accumulate. If unset, as many as fit."""


class Stage2Config(Stage3Config, CachingStageConfig):
    epochs: Positive = 40
    most_steps: Count = 80_000
    learning_rate: Positive = 1e-4
    noise_draws: Count = 4
    vlm_learning_rate: Positive = 1e-5
    """The peak for the VLM's own weights. LoRA's take `learning_rate`."""
    lora_rank: Annotated[int, Field(ge=0, le=1024)] | None = None
    """Train the VLM through LoRA, or with 0 in full. If unset, 32 only where a GPU's memory needs it."""
    checkpointing: bool | None = None
    """Recompute the VLM's activations in the backward pass. If unset, only where memory needs it."""
    augment: AugmentConfig = AugmentConfig(crop=0.05)
    augmentations: Count | None = 4
    """Fixed augmentations for which frozen models' outputs are cached. If unset, from 1 to 4 by the dataset's size."""
    regularise: RegulariseConfig = RegulariseConfig()
    single_frame_share: Share = 0.15
    """The share of samples that are one-frame episodes."""
    usual_stride_share: Share = 0.75
    """The share of samples whose history is spaced by the replanning interval, so that it tells the robot's speed."""
    committed_share: Share = 0
    """The share of flow-matching draws in which the chunk's start is given. With 0, a rollout splices chunks."""
    flow_time_power: Positive = 3
    """The flow's time is a uniform draw to this power. Early times, which show the least of the answer, teach most."""
    demonstrated_share: Share = 0.2
    """The share of the stage in which demonstrated actions condition the dynamics module."""
    action_weight: Weight = 10.0
    """w_act."""
    geometry_weight: Weight = 1.0
    """Of geometry within L_cur and L_fut, where visibility and masks have 1."""


class InterlocksConfig(Strict):
    """The faults on which a policy holds the robot still."""

    cameras: bool = True
    """A camera that is blank or frozen."""
    wiring: bool = True
    """Cameras that are swapped, flipped or in BGR."""
    state: bool = True
    """A state that does not follow the commands."""
    objects: bool = True
    """An object that training never had, or that has been out of sight for too long."""


class Config(Strict):
    preset: Literal["tiny", "small", "paper"] = "paper"
    """Where the other settings start from."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds weights, samples and noise in training."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    precision: Literal["auto", "float32", "bfloat16", "fp8", "int8"] = "auto"
    """`auto` is bfloat16 where the processor has instructions for it. `fp8` and `int8` are for a trained policy."""
    compile: bool | None = None
    """Whether to use torch.compile. If unset, on for a GPU and for int8. On a CPU it needs a C++ compiler."""
    interlocks: InterlocksConfig = InterlocksConfig()
    data: DataConfig = DataConfig()
    annotate: AnnotateConfig = AnnotateConfig()
    encoder: EncoderConfig = EncoderConfig()
    vlm: VlmConfig = VlmConfig()
    policy: PolicyConfig = PolicyConfig()
    components: Components = Components()
    training: TrainingConfig = TrainingConfig()
    stage1: Stage1Config = Stage1Config()
    stage2: Stage2Config = Stage2Config()
    stage3: Stage3Config = Stage3Config()


def policy_models(config: Config) -> list[str]:
    """Returns the settings that name the pretrained models which a policy needs."""
    if config.components.object_interface:
        return ["vlm.model", *FROZEN_MODELS]
    return ["vlm.model", "encoder.backbone"] if config.vlm.image_tower == "sam2" else ["vlm.model"]
