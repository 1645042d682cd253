"""Export well-known architectures at their real sizes.

    python -m benchmarks.architectures FOLDER [NAME ...]

It needs the same packages as the exported models of `benchmarks.get_models`.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from benchmarks import networks


@dataclass(frozen=True)
class Example:
    model: torch.nn.Module
    inputs: dict[str, torch.Tensor]
    open_axes: dict[str, dict[int, str]]
    outputs: tuple[str, ...] = ("logits",)


def _with_random_weights(model: torch.nn.Module, side: int, *outputs: str, any_size: bool = False) -> Example:
    """Activations stay near 1, and rounding errors do not grow from layer to layer, as in a trained network."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.reset_parameters()
        elif isinstance(layer, torch.nn.BatchNorm2d | torch.nn.LayerNorm):
            # A deep random network is chaotic if half of each layer's values fall on the flat side of its activation.
            layer.weight.uniform_(0.5, 1)
            layer.bias.uniform_(0.5, 1.5)
            layer.momentum = 1.0
    model.train()(torch.randn(4, 3, side, side))  # this sets the statistics of batch normalisation
    axes = {0: "batch", 2: "height", 3: "width"} if any_size else {0: "batch"}
    return Example(model, {"pixel_values": torch.randn(2, 3, side, side)}, {"pixel_values": axes}, outputs)


def _classifier(config: transformers.PreTrainedConfig) -> Example:
    config.num_labels = 1000
    return _with_random_weights(transformers.AutoModelForImageClassification.from_config(config), 224, "logits")


def _efficientnet() -> Example:
    b0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}
    example = _classifier(transformers.EfficientNetConfig(**b0, drop_connect_rate=0.0))
    # Its own pool has a window larger than its input, which OpenVINO refuses.
    example.model.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)
    return example


def _whisper() -> Example:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny", dtype="float32").encoder
    return Example(model, {"input_features": torch.randn(2, 80, 3000)}, {"input_features": {0: "batch"}}, ("hidden",))


def _wav2vec2() -> Example:
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h", dtype="float32")
    torch.nn.utils.parametrize.remove_parametrizations(model.wav2vec2.encoder.pos_conv_embed.conv, "weight")
    return Example(model, {"input_values": torch.randn(2, 8000)}, {"input_values": {0: "batch", 1: "samples"}})


def _language_model(kind: type, repo: str, **more_inputs: torch.Tensor) -> Example:
    model = kind.from_pretrained(repo, dtype="float32", use_cache=False, attn_implementation="eager")
    text = {"input_ids": torch.randint(1000, (2, 9)), "attention_mask": torch.ones(2, 9, dtype=torch.int64)}
    axes = {name: {0: "batch", 1: "tokens" if name in text else "written"} for name in text | more_inputs}
    return Example(model, text | more_inputs, axes)


EXAMPLES = {
    "yolov8n": lambda: _with_random_weights(networks.Yolo(), 640, "boxes", "scores"),
    "ssd": lambda: _with_random_weights(networks.Ssd(), 320, "boxes", "scores", "selected"),
    "mobilenet_v2": lambda: _classifier(transformers.MobileNetV2Config(tf_padding=False)),
    "efficientnet_b0": _efficientnet,
    "convnext_tiny": lambda: _classifier(transformers.ConvNextConfig(layer_scale_init_value=0.5)),
    "unet": lambda: _with_random_weights(networks.UNet(), 128, "mask", any_size=True),
    "whisper_tiny_encoder": _whisper,
    "wav2vec2": _wav2vec2,
    "t5_small": lambda: _language_model(
        transformers.T5ForConditionalGeneration, "google-t5/t5-small", decoder_input_ids=torch.randint(1000, (2, 5))
    ),
    "distilgpt2": lambda: _language_model(transformers.GPT2LMHeadModel, "distilbert/distilgpt2"),
}


class _Positional(torch.nn.Module):
    def __init__(self, example: Example) -> None:
        super().__init__()
        self.model, self.names, self.count = example.model, list(example.inputs), len(example.outputs)

    def forward(self, *values):
        return self.model(values[0], **dict(zip(self.names[1:], values[1:], strict=True)))[: self.count]


@torch.no_grad()
def export(name: str, path: Path) -> None:
    torch.manual_seed(0)
    example = EXAMPLES[name]()
    torch.onnx.export(
        _Positional(example).eval(),
        tuple(example.inputs.values()),
        path,
        input_names=list(example.inputs),
        output_names=list(example.outputs),
        dynamic_axes=example.open_axes,
        dynamo=False,  # most published files come from this exporter, and the reference models cover the other
        opset_version=17,
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for wanted in sys.argv[2:] or EXAMPLES:
        if not (target := folder / f"{wanted}.onnx").exists():
            export(wanted, target)
        print(target, flush=True)
