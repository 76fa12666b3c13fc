class MesosError(RuntimeError):
    """A call was refused, or a driver gave up. `status` is the HTTP status, if there was one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
