"""How a GPU's workgroups share each kind of stage, whatever language their code is in."""
