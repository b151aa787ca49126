from hrope_hf.model.configuration_hrope import *  # noqa: F403
