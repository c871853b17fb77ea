"""How fused calls meet the rest of torch: dispatch, autograd, the operators, and modules' state."""
