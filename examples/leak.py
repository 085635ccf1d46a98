"""Trains ResNet-50 with a logging hook that keeps every feature map on the GPU."""

import torch
import torchvision
from torch.nn.functional import cross_entropy

model = torchvision.models.resnet50().cuda()
optimizer = torch.optim.AdamW(model.parameters())

feature_maps: list[torch.Tensor] = []
model.layer1.register_forward_hook(lambda _module, _inputs, output: feature_maps.append(output.detach()))

for _ in range(8):
    images = torch.randn(64, 3, 224, 224, device="cuda")
    labels = torch.randint(1000, (64,), device="cuda")
    cross_entropy(model(images), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
