"""Speed up an existing model with `fuse`, and train it as before. The data is made up."""

import torch
from torch import nn

import fusedlinear as fl


class Demand(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(3, 10), nn.Sigmoid(), nn.Linear(10, 5), nn.Sigmoid(), nn.Linear(5, 1)
        )

    def forward(self, x):
        return self.net(x)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(2048, 3, device=device)
price, temperature, weekend = x.T
demand = (2 - price + 0.5 * temperature.abs() + (weekend > 0.5))[:, None]

model = fl.fuse(Demand().to(device))
optimizer = torch.optim.Adam(model.parameters(), 0.03)
for step in range(401):
    loss = (model(x) - demand).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

print(fl.explain(model, x))
