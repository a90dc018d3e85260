"""What each kind of project needs in order to follow a plan."""
