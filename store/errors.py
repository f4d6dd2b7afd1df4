"""Every failure that a user can act on. The message names the cause and the remedy."""


class LayertapError(Exception):
    """Shown without a traceback."""


class InputError(LayertapError):
    """A file or an option cannot be used as given."""


class NotFoundError(LayertapError):
    """No such store, collection, column, layer, id or artefact."""


class NotReadyError(LayertapError):
    """The row exists, but it failed or is not yet extracted."""


class MismatchError(LayertapError):
    """The recipe, or the content under a known id, differs from the store's."""


class DamagedError(LayertapError):
    """A committed object is missing or does not match its checksum."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key} is {self.problem}. Run `layertap verify`, then run the extraction again to repair it."


class StorageError(LayertapError):
    """The storage is unreachable, full, or refuses the credentials."""


class ReadOnlyError(StorageError):
    """The storage answers, but does not take writes from us."""


class ConflictError(StorageError):
    """A conditional write lost its race."""


class LeaseError(LayertapError):
    """Another job writes to this store."""


class ModelError(LayertapError):
    """The model cannot be loaded, or does not compute what it should."""


class PlanError(LayertapError):
    """The hardware cannot hold or finish the job."""


class ReplicaLostError(PlanError):
    """One of a replica's actors died."""
