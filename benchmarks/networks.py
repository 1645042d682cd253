"""Convolutional networks that transformers lacks, in their published sizes. Importing this needs PyTorch."""

import itertools

import torch
from torch import nn
from torch.nn import functional


def _convolution(inputs, outputs, size=1, stride=1, groups=1, activation=nn.SiLU):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


def _cell_centres(height, width):
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([columns, rows]).flatten(1) + 0.5


class _CrossStage(nn.Module):
    """YOLOv8's C2f."""

    def __init__(self, inputs, outputs, depth=1, *, residual=False):
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.first, self.last = _convolution(inputs, outputs), _convolution((2 + depth) * half, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(_convolution(half, half, 3), _convolution(half, half, 3)) for _ in range(depth)
        )
        self.halves = [half, half]

    def forward(self, x):
        parts = list(self.first(x).split(self.halves, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class _PyramidPooling(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.last = _convolution(channels, channels // 2), _convolution(2 * channels, channels)

    def forward(self, x):
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


class Yolo(nn.Module):
    """YOLOv8n for 640 x 640 pixels. It gives 8400 boxes, and their scores in 80 classes."""

    SIDE, STRIDES, BINS, CLASSES = 640, (8, 16, 32), 16, 80

    def __init__(self):
        super().__init__()

        def stage(channels, depth):
            return _convolution(channels // 2, channels, 3, 2), _CrossStage(channels, channels, depth, residual=True)

        def head(inputs, width):
            return nn.Sequential(
                _convolution(inputs, width, 3), _convolution(width, width, 3), nn.Conv2d(width, width, 1)
            )

        self.fine = nn.Sequential(_convolution(3, 16, 3, 2), *stage(32, 1), *stage(64, 2))
        self.middle = nn.Sequential(*stage(128, 2))
        self.coarse = nn.Sequential(*stage(256, 1), _PyramidPooling(256))
        self.merges = nn.ModuleList(_CrossStage(*pair) for pair in ((384, 128), (192, 64), (192, 128), (384, 256)))
        self.reductions = nn.ModuleList(_convolution(channels, channels, 3, 2) for channels in (64, 128))
        self.box_heads = nn.ModuleList(head(channels, 4 * self.BINS) for channels in (64, 128, 256))
        self.class_heads = nn.ModuleList(head(channels, self.CLASSES) for channels in (64, 128, 256))
        grids = [_cell_centres(self.SIDE // stride, self.SIDE // stride) for stride in self.STRIDES]
        self.centres = torch.cat(grids, 1)
        self.strides = torch.cat([torch.full_like(grid[0], s) for grid, s in zip(grids, self.STRIDES, strict=True)])
        self.bins = torch.arange(float(self.BINS)).view(1, self.BINS, 1, 1)

    def forward(self, pixels):
        fine = self.fine(pixels)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.merges[0](torch.cat([functional.interpolate(coarse, scale_factor=2.0), middle], 1))
        fine = self.merges[1](torch.cat([functional.interpolate(middle, scale_factor=2.0), fine], 1))
        middle = self.merges[2](torch.cat([self.reductions[0](fine), middle], 1))
        coarse = self.merges[3](torch.cat([self.reductions[1](middle), coarse], 1))
        sides, logits = (
            torch.cat([head(x).flatten(2) for head, x in zip(heads, (fine, middle, coarse), strict=True)], 2)
            for heads in (self.box_heads, self.class_heads)
        )
        shares = sides.view(-1, 4, self.BINS, len(self.strides)).transpose(1, 2).softmax(1)
        before, after = functional.conv2d(shares, self.bins).flatten(1, 2).split([2, 2], 1)
        boxes = torch.cat([self.centres + (after - before) / 2, before + after], 1) * self.strides
        return boxes, logits.sigmoid()


class _NonMaxSuppression(torch.autograd.Function):
    """PyTorch has no such operator, so this one only stands for ONNX's while a model is traced."""

    @staticmethod
    def forward(context, boxes, scores, *limits):
        return torch.zeros(1, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, *inputs):
        return graph.op("NonMaxSuppression", *inputs, center_point_box_i=1)


class Ssd(nn.Module):
    """SSD on MobileNetV1 for 320 x 320 pixels. It selects from 2034 boxes, in each of 90 classes."""

    GRIDS, ANCHORS, CLASSES = (20, 10, 5, 3, 2, 1), (3, 6, 6, 6, 6, 6), 90

    def __init__(self):
        super().__init__()

        def layer(*sizes):
            return _convolution(*sizes, activation=nn.ReLU6)

        def separable(inputs, outputs, stride):
            return nn.Sequential(layer(inputs, inputs, 3, stride, inputs), layer(inputs, outputs))

        def heads(width):
            pairs = zip(channels, self.ANCHORS, strict=True)
            return nn.ModuleList(nn.Conv2d(inputs, anchors * width, 1) for inputs, anchors in pairs)

        widths, strides = (32, 64, 128, 128, 256, 256, *[512] * 6), (1, 2, 1, 2, 1, 2, *[1] * 5)
        body = [separable(*pair, stride) for pair, stride in zip(itertools.pairwise(widths), strides, strict=True)]
        channels = (512, 1024, 512, 256, 256, 128)
        self.stages = nn.ModuleList(
            [
                nn.Sequential(layer(3, 32, 3, 2), *body),
                nn.Sequential(separable(512, 1024, 2), separable(1024, 1024, 1)),
                *(nn.Sequential(layer(a, b // 2), layer(b // 2, b, 3, 2)) for a, b in itertools.pairwise(channels[1:])),
            ]
        )
        self.box_heads, self.class_heads = heads(4), heads(self.CLASSES)
        priors = []
        for grid, anchors, scale in zip(self.GRIDS, self.ANCHORS, torch.linspace(0.2, 0.95, 6), strict=True):
            ratios = torch.tensor([1, 2, 1 / 2, 3, 1 / 3, 1.2][:anchors]).sqrt()
            centres, sizes = _cell_centres(grid, grid).T / grid, scale * torch.stack([ratios, 1 / ratios], 1)
            priors.append(torch.cat(torch.broadcast_tensors(centres[:, None], sizes), 2).flatten(0, 1))
        self.centres, self.sizes = (part.contiguous() for part in torch.cat(priors).split(2, 1))

    def forward(self, pixels):
        maps = list(itertools.accumulate(self.stages, lambda x, stage: stage(x), initial=pixels))[1:]
        offsets, logits = (
            torch.cat([head(x).permute(0, 2, 3, 1).flatten(1) for head, x in zip(heads, maps, strict=True)], 1)
            for heads in (self.box_heads, self.class_heads)
        )
        shifts, growths = offsets.view(-1, len(self.sizes), 4).split([2, 2], 2)
        boxes = torch.cat([self.centres + 0.1 * shifts * self.sizes, (0.2 * growths).exp() * self.sizes], 2)
        scores = logits.view(-1, len(self.sizes), self.CLASSES).sigmoid().transpose(1, 2)
        # These are the most boxes of a class, the largest overlap and the lowest score, which lets every box compete.
        limits = torch.tensor([100]), torch.tensor([0.6]), torch.tensor([1e-8])
        return boxes, scores, _NonMaxSuppression.apply(boxes, scores, *limits)


class UNet(nn.Module):
    """Four levels from 32 channels up, with padding and batch normalisation."""

    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(*(_convolution(each, outputs, 3, activation=nn.ReLU) for each in (inputs, outputs)))

        widths = (32, 64, 128, 256, 512)
        self.encoders = nn.ModuleList(block(*pair) for pair in itertools.pairwise((3, *widths)))
        self.enlargers = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in itertools.pairwise(widths[::-1]))
        self.decoders = nn.ModuleList(block(*pair) for pair in itertools.pairwise(widths[::-1]))
        self.last = nn.Conv2d(widths[0], 1, 1)

    def forward(self, pixels):
        skipped = [self.encoders[0](pixels)]
        for encoder in self.encoders[1:]:
            skipped.append(encoder(functional.max_pool2d(skipped[-1], 2)))
        x = skipped.pop()
        for enlarger, decoder in zip(self.enlargers, self.decoders, strict=True):
            x = decoder(torch.cat([enlarger(x), skipped.pop()], 1))
        return (self.last(x).sigmoid(),)
