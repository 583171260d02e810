"""Options as the keys of a table in suite.toml."""

from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field, create_model
from pydantic_core import PydanticCustomError

from crosskern.options.declaration import Group, Option
from crosskern.system.validation import Table


class OptionTable(Table):
    """A table with a key for each option of a group."""

    option_names: ClassVar[frozenset[str]] = frozenset()

    @property
    def given(self) -> dict[str, Any]:
        """The values of the options that it sets, without a subclass's other keys."""
        return self.model_dump(include=set(self.option_names), exclude_none=True)


def table_of(group: Group, as_lists: bool = False) -> Any:
    """Makes a base class with an optional key for each option. With `as_lists`, each key takes several values."""
    keys: dict[str, Any] = {}
    for one in group:
        value: Any = Annotated[one.kind, AfterValidator(partial(_checked, one))]
        keys[one.name] = (Annotated[list[value], Field(min_length=1)] if as_lists else value) | None, None
    table = create_model("Options", __base__=OptionTable, **keys)
    table.option_names = frozenset(keys)
    return table


def _checked(option: Option, value: Any) -> Any:
    if objection := option.objection(value):
        raise PydanticCustomError("option", "{objection}", {"objection": objection})
    return value
