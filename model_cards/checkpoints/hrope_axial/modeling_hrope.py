from hrope_hf.model.modeling_hrope import *  # noqa: F403
