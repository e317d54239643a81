"""What every form provides."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple


class Parts(NamedTuple):
    # A built-in dict or list. It is also what stands in for the value where its class is not at hand.
    children: Any
    # All else that it takes to rebuild the value. This holds no tensors.
    static: Any = None


class Form(ABC):
    """One way to take values apart. No form imports a library, or calls a class that a checkpoint names."""

    # Its name in the stored tree.
    name: ClassVar[str]
    # In a template, a structure's children are restored one by one. Any other value is restored as a whole.
    is_structure: ClassVar[bool] = False

    @abstractmethod
    def fits(self, cls: type) -> bool:
        """Whether instances of this class may have this form."""

    @abstractmethod
    def take_apart(self, value: Any) -> Parts | None:
        """For an instance of a class that fits. None if it has another form."""

    @abstractmethod
    def put_together(self, cls: Any, parts: Parts) -> Any:
        """A new value."""

    @abstractmethod
    def refill(self, template: Any, parts: Parts) -> Any:
        """The template with these contents: itself, if it can take them."""

    def misfit(self, template: Any, static: Any) -> str | None:
        """Why a stored value of this form is not one for the template."""
        return None

    def is_frozen(self, cls: type) -> bool:
        """Whether a template of this class is to be replaced, since others may count on its value."""
        return False

    def children_like(self, template: Any, static: Any, own: Any) -> Any:
        """The template's children, if it were taken apart as the stored value was."""
        return own

    def stand_in(self, parts: Parts) -> Any:
        return parts.children
