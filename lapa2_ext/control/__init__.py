"""What is boosted, and by how much. Plain tensors and dataclasses that know no model."""
