"""Fit an image with a coordinate network of sine layers, and save both to fitted.png."""

import math

import matplotlib.pyplot as plt
import torch

import fusedlinear as fl

SIZE, FREQUENCY = 64, 30.0

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
axis = torch.linspace(-1, 1, SIZE, device=device)
points = torch.stack(torch.meshgrid(axis, axis, indexing="ij"), -1)
u, v = points.unbind(-1)
image = torch.stack([(12 * points.norm(dim=-1)).cos(), (9 * u * v).sin(), u], -1) / 2 + 0.5

model = fl.FusedMLP([2, 64, 64, 3], fl.Sine(FREQUENCY), output_activation="sigmoid", device=device)
for layer in model.layers[1:]:  # keep each sine's argument near unit variance
    bound = math.sqrt(6 / layer.in_features) / FREQUENCY
    torch.nn.init.uniform_(layer.weight, -bound, bound)

optimizer = torch.optim.Adam(model.parameters(), 1e-3)
for _ in range(300):
    loss = (model(points) - image).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

with torch.no_grad():
    fitted = model(points)
print(f"PSNR {-10 * math.log10((fitted - image).square().mean()):.1f} dB")
plt.imsave("fitted.png", torch.cat([image, fitted], 1).cpu().numpy())
