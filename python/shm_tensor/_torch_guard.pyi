# The build writes this module. Importing it checks the running torch against the stamp.
