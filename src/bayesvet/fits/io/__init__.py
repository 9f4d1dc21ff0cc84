"""Reading and writing fits: netCDF files, ArviZ DataTrees and Stan's CSV files."""
