# Your own torch module or step. Add its arguments as +model.hidden=256.
name: custom
_target_: null
