"""Why a request can fail. A front maps these to its own statuses."""


class RequestError(Exception):
    """The message is for the client."""


class InvalidRequest(RequestError):
    pass


class Overloaded(RequestError):
    pass


class Unavailable(RequestError):
    pass


class TargetFailure(RequestError):
    pass
