from circlepass.ops.options import default_options, operator_names, options_table_of
from circlepass.schema import FORMATS, schema_of
from scripts.make_operator_types import STUB, stub
from scripts.make_schema import SCHEMA_DIR, schema_files


def test_tables_are_what_the_installed_bindings_give():
    assert {name: (SCHEMA_DIR / name).read_text() for name in schema_files()} == schema_files()


def test_the_types_of_op_are_current():
    assert STUB.read_text(encoding="utf-8") == stub(), "run python -m scripts.make_operator_types"


def test_every_options_table_belongs_to_an_operator():
    used = {options_table_of(op) for op in operator_names()}
    for schema in map(schema_of, FORMATS):
        assert {*schema.enums["BuiltinOptions"], *schema.enums["BuiltinOptions2"]} - used == {
            "NONE"
        }


def test_enums_go_by_name():
    assert default_options("CONV_2D")["padding"] == "SAME"
    numbers = [schema_of(format).enums["TensorType"]["UINT4"] for format in FORMATS]
    assert numbers == [20, -1]
