"""The files that travel with a checkpoint. They import only their siblings."""
