"""Logic gates from `step` layers with fixed weights."""

import torch

import fusedlinear as fl

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]], device=device)

# One layer: a gate fires when enough of its inputs do.
weight, bias = x.new_tensor([[1, 1], [1, 1]]), x.new_tensor([-1, -2])
either, both = fl.linear(x, weight, bias, "step").T

# XOR and NAND need a second layer, which reads OR and AND. On a GPU the two layers are one launch.
weights, biases = [weight, x.new_tensor([[1, -1], [0, -1]])], [bias, x.new_tensor([-1, 0])]
xor, nand = fl.mlp(x, weights, biases, "step", output_activation="step").T

for name, column in {"OR": either, "AND": both, "XOR": xor, "NAND": nand}.items():
    print(name, column.int().tolist())
