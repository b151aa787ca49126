"""Files and rows -> documents. `formats.FORMATS` names the reader of each kind of file."""
