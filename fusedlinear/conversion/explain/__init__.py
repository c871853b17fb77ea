"""`run` calls the model, `operations` counts, `launches` asks the planner and `rows` names the layers."""
