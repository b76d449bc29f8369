"""Why the server will not run. Each message is written to be shown to an operator as it is."""


class StartError(Exception):
    """The settings are sound, but the server could not start with them, as on a taken port."""
