import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
import xlsxwriter

import fedweave as fw
from support import patients, shared_data

pytestmark = pytest.mark.usefixtures("elsewhere")

TABLE = patients()
CSV = TABLE.write_csv()
GERMAN = TABLE.write_csv(separator=";", decimal_comma=True, date_format="%d.%m.%Y")
HEADER, *LINES = CSV.splitlines()


def load(path, **settings):
    return fw.load_clients(path, **{"label": "outcome", "client": "site"} | settings)


def of_text(text, name="t.csv", written="utf-8", **settings):
    Path(name).write_bytes(text.encode(written))
    return load(name, **settings)


def assert_is_clean(data):
    clean = of_text(CSV, "clean.csv")
    assert [name.lower() for name in data.classes] == ["ill", "well"]
    assert [name.lower() for name in data.train] == ["basel", "genève", "zürich"]
    for found, expected in ((data.train, clean.train), (data.test, clean.test)):
        torch.testing.assert_close(list(found.values()), list(expected.values()), rtol=0, atol=0)


def with_line(row, change):
    """Rows count as in a spreadsheet."""
    lines = CSV.splitlines()
    lines[row - 1] = change(lines[row - 1])
    return "\n".join(lines)


def with_cell(row, column, text):
    return with_line(
        row, lambda line: ",".join(text if at == column else cell for at, cell in enumerate(line.split(",")))
    )


SPELLINGS = {
    "semicolons and decimal commas": GERMAN,
    "thousands": re.sub(r";(1)(\d{3},)", r";\1.\2", GERMAN),
    "thousands with spaces and a currency": re.sub(r";(1)(\d{3},\d+)", ";\\1\xa0\\2 €", GERMAN),
    "quoted thousands": re.sub(r",(1)(\d{3}\.\d+)", r',"\1,\2"', CSV),
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CSV),
    "tabs": CSV.replace(",", "\t"),
    "bars": CSV.replace(",", "|"),
    "spaces": CSV.replace(",", " , "),
    "all quoted": TABLE.write_csv(quote_style="always"),
    "windows lines": CSV.replace("\n", "\r\n"),
    "old mac lines": CSV.replace("\n", "\r"),
    "title": "Patients, all sites, spring, 2020, draft\nby the study office\n\n" + CSV,
    "title in cells": "Patients;;;;;\n;;;;;\n" + GERMAN,
    "excel's hint": "sep=;\n" + GERMAN,
    "empty rows": "\n\n" + CSV.replace("\n", "\n\n,,,,,\n , ,,,,\n"),
    "empty columns": "".join(f",{line},,\n" for line in CSV.splitlines()),
    "an index": f",{HEADER}\n" + "".join(f"{at},{line}\n" for at, line in enumerate(LINES)),
    "header again": "\n".join([HEADER, *LINES[:50], HEADER, *LINES[50:]]),
    "other order": TABLE.select(reversed(TABLE.columns)).write_csv(),
    "full width": re.sub(r"\d+\.\d+", lambda number: "".join(chr(ord(c) + 0xFEE0) for c in number[0]), CSV),
    "capitals": CSV.upper(),
    "markers": TABLE.write_csv(null_value="N/A"),
    "question marks": TABLE.write_csv(null_value="?"),
    "american dates": TABLE.write_csv(date_format="%m/%d/%y"),
    "british dates": TABLE.write_csv(date_format="%d/%m/%Y"),
    "named months": TABLE.write_csv(date_format="%B %-d, %Y", quote_style="always"),
    "short months": TABLE.write_csv(date_format="%d-%b-%Y"),
    "midnights": TABLE.write_csv(date_format="%Y-%m-%dT00:00:00"),
    "slashes": TABLE.write_csv(date_format="%Y/%m/%d"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_table_as_people_save_it(name):
    assert_is_clean(of_text(SPELLINGS[name]))


@pytest.mark.parametrize("written", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(written):
    assert_is_clean(of_text(CSV.replace(",", "\t"), "T.TXT", written))


def test_another_encoding_can_be_named():
    assert (
        "Москва"
        in of_text(CSV.replace("Zürich", "Москва").replace("è", "e"), written="cp1251", encoding="cp1251").train
    )


@pytest.mark.parametrize("role", [{}, {"text": "odd"}, {"client": "odd"}, {"label": "odd", "task": "classification"}])
@pytest.mark.parametrize(("cell", "kind"), [([1, 2], "List"), (b"\xff", "Binary")])
def test_a_column_of_no_plain_values_is_named(cell, kind, role):
    TABLE.with_columns(odd=pl.Series([cell] * len(TABLE))).write_parquet("t.parquet")
    with pytest.raises(ValueError, match=f"the column 'odd' holds {kind}"):
        load("t.parquet", **role)
    assert_is_clean(load("t.parquet", ignore="odd"))


@pytest.mark.parametrize("settings", [{}, {"categorical": "stay"}])
def test_durations_count_as_days(settings):
    days = pl.row_index() % 3 + 1
    TABLE.with_columns(stay=pl.duration(days=days)).write_parquet("spans.parquet")
    TABLE.with_columns(stay=days).write_parquet("days.parquet")
    found, expected = (list(load(name, **settings).train.values()) for name in ("spans.parquet", "days.parquet"))
    torch.testing.assert_close(found, expected)


def test_parquet_and_excel():
    TABLE.with_columns(pl.col("smoker").cast(pl.Categorical), __index_level_0__=pl.row_index()).write_parquet(
        "t.parquet"
    )
    assert_is_clean(load("t.parquet"))
    with xlsxwriter.Workbook("t.xlsx") as book:
        book.add_worksheet("Notes").write("A1", "About this file")
        book.add_worksheet("Data").write("B1", "Patients")
        TABLE.write_excel(book, "Data", position="B3")
    assert_is_clean(load("t.xlsx"))
    with xlsxwriter.Workbook("two.xlsx") as book:
        TABLE.head(9).write_excel(book, "Old")
        TABLE.write_excel(book, "New")
    with pytest.raises(ValueError, match="any of the sheets Old, New"):
        load("two.xlsx")
    assert_is_clean(load("two.xlsx", sheet="new"))


def test_a_file_for_each_client_in_its_own_dialect():
    Path("sites").mkdir()
    basel, geneva, zurich = (TABLE.filter(site=name).drop("site") for name in ("Basel", "Genève", "Zürich"))
    basel.write_csv("sites/Basel.csv", date_format="%m/%d/%Y")
    geneva.select(reversed(geneva.columns)).rename(str.upper).write_csv(
        "sites/Genève.csv", separator=";", decimal_comma=True, date_format="%d/%m/%Y"
    )
    zurich.write_excel("sites/Zürich.xlsx")
    Path("sites/README.txt").write_text("notes")
    Path("sites/~$Zürich.xlsx").write_text("Excel's lock")
    joined = pl.concat([TABLE.filter(site=name) for name in ("Basel", "Genève", "Zürich")])
    expected, found = of_text(joined.write_csv()), load("sites", client=None)
    torch.testing.assert_close(found.train, expected.train, rtol=0, atol=0)
    assert list(load("sites/*.csv", client=None).train) == ["Basel", "Genève"]
    assert list(load("sites", client=None, partition=fw.Iid(clients=2)).train) == [0, 1]
    basel.drop("age").write_csv("sites/Basel.csv")
    with pytest.raises(ValueError, match=r"Basel\.csv lacks the column 'AGE', which Genève\.csv has"):
        load("sites", client=None)
    basel.with_columns(basel["age"].cast(pl.String).scatter(4, "old")).write_csv("sites/Basel.csv")
    with pytest.raises(ValueError, match=r"Basel\.csv, row 6: the column 'age' has 'old'"):
        load("sites", client=None)


@pytest.mark.parametrize(
    ("files", "clients"),
    [
        ("train test", [0, 1]),
        ("heart_train heart_test", [0, 1]),
        ("data/train-00000-of-00001 data/test-00000-of-00001", [0, 1]),
        ("a/train a/test b/train b/test", ["a", "b"]),
        ("train/a test/a train/b test/b", ["a", "b"]),
        ("a/2020 a/2021 b/2020 b/2021", ["a", "b"]),
        ("a_train a_test b_train b_test", ["a", "b"]),
        ("dev_1 dev_2 LICENSED", ["dev_1", "dev_2", "LICENSED"]),
    ],
)
def test_which_files_are_one_client(files, clients):
    for file in files.split():
        Path("d", file).parent.mkdir(parents=True, exist_ok=True)
        TABLE.head(30).write_csv(Path("d", f"{file}.csv"))
    assert list(load("d", client=None).train) == clients


def test_a_workbooks_numbers_are_never_thousands_and_merged_cells_hold_for_their_rows():
    with xlsxwriter.Workbook("t.xlsx") as book:
        sheet = book.add_worksheet()
        for at, row in enumerate([("site", "dose", "outcome"), ("x", 6.096, "p"), (None, "5,123", "q")]):
            sheet.write_row(at, 0, row)
        sheet.merge_range("A2:A3", "x")
    with pytest.raises(ValueError, match=r"row 3: .* whose mark may be"):
        load("t.xlsx")
    x, _ = load("t.xlsx", decimal=",", standardise=False, test_share=0).train["x"]
    assert sorted(x.flatten().tolist()) == pytest.approx([5.123, 6.096])


def test_labels_that_are_codes_keep_their_spelling():
    assert of_text("site,a,outcome\nx,1,007\nx,2,010").classes == ["007", "010"]
    assert of_text("site,a,outcome\nx,1,250.1\nx,2,401.9", task="classification").classes == ["250.1", "401.9"]


def test_the_inputs_are_fitted_on_training_rows_alone():
    data = of_text(CSV, test_clients=["Basel"])
    trained, tested = TABLE.filter(pl.col("site") != "Basel"), TABLE.filter(site="Basel")
    assert data.preprocessing.names == [
        *("age", "seen", "smoker = daily", "smoker = former", "smoker = never", "smoker is missing"),
        *("weight", "weight is missing"),
    ]
    days = [table["seen"].cast(pl.Int32) for table in (tested, trained)]
    expected = [
        (tested["age"] - trained["age"].mean()) / trained["age"].std(0),
        (days[0] - days[1].mean()) / days[1].std(0),
        *(tested["smoker"].eq_missing(name) for name in ("daily", "former", "never", None)),
        ((tested["weight"] - trained["weight"].mean()) / trained["weight"].std(0)).fill_null(0),
        tested["weight"].is_null(),
        tested["outcome"] == "well",
    ]
    found = torch.column_stack(data.test["Basel"]).numpy()
    expected = np.column_stack([column.cast(pl.Float64) for column in expected])
    np.testing.assert_allclose(*(rows[np.lexsort(rows.round(4).T)] for rows in (found, expected)), atol=1e-5)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (CSV, {"label": "outcom"}, "unknown column 'outcom'; did you mean 'outcome'"),
        (CSV, {"ignore": "smokr"}, "did you mean 'smoker'"),
        (CSV, {"label": None}, "name the column to predict with --label: one of site, age"),
        (CSV, {"client": "Outcome"}, "cannot be the label and also"),
        (CSV, {"features": ["age", "Outcome"]}, "both a feature and the label"),
        (CSV, {"task": "regression"}, "row 2: the column 'outcome' has '.*', which is no number"),
        (CSV, {"label": "age"}, "may be classes or amounts"),
        ("Title\n\n" + with_cell(100, 1, "4O"), {}, "row 102: the column 'age' has '4O', which is no number"),
        (with_cell(9, 2, "inf"), {}, "row 9: the column 'weight' has 'inf'"),
        (with_cell(9, 4, "soon"), {}, "row 9: the column 'seen' has 'soon', which is no date"),
        (with_cell(9, 4, "2020-02-31"), {}, "row 9: .* no date in the calendar"),
        (with_cell(9, 0, " "), {}, "row 9: the column 'site' is empty"),
        (with_cell(110, 2, "12,5"), {}, "row 110 has '.*' in column 7, which has no header"),
        (with_cell(9, 3, '"never'), {}, "row 9 has a stray quote"),
        (CSV.replace("weight", "AGE"), {}, "names the column 'age' twice"),
        ("site;a;outcome\nx;1,234;p\nx;7;q", {}, "row 2: .*'1,234', whose mark may be"),
        ("site,a,outcome\nx,01/02/2020,p\nx,03/04/2020,q", {}, "row 2: .* either way round"),
        ("site,a,outcome\nx,13/02/2020,p\nx,14/02/2020,p\nx,03/14/2020,q", {}, "row 4: .* the other way round"),
        ('site,ph,codes,outcome\nx,7.412,"1,2",p\nx,7.3,"3,4",q', {}, "'7.412', whose mark may be"),
        (CSV.replace("outcome", "label"), {"label": None, "features": "label"}, "both a feature and the label"),
        ("1,2,3\n4,5,6", {}, "row 1 holds numbers where the header should be"),
        (HEADER, {}, "no rows under its header"),
        ("", {}, "the table is empty"),
        ("PK\0\0\0", {}, "not a text file"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_file_and_row(text, settings, message):
    with pytest.raises(ValueError, match=rf"t\.csv: .*{message}"):
        of_text(text, **settings)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_a_damaged_file_is_named(name):
    with pytest.raises(ValueError, match=name):
        of_text("no table", name)


@pytest.mark.parametrize(
    ("cells", "settings", "values"),
    [
        (["1,234", "7"], {"decimal": ","}, [1.234, 7]),
        (["1,234", "7"], {"decimal": "."}, [1234, 7]),
        (["1.234", "0,5"], {}, [1234, 0.5]),
        (["1,5", "2.25", "3,5"], {}, [1.5, 2.25, 3.5]),
        (["12,5%", "\N{MINUS SIGN}1E3"], {}, [0.125, -1000]),
        (["$1'200.50", "3"], {}, [1200.5, 3]),
        (["-999", "4", "-999.0", "unknown"], {"missing": [-999, "Unknown"]}, [0, 4, 0, 0]),
        (["-999,0", "4,5"], {"missing": "-999,0"}, [0, 4.5]),
        (["1.1.55", "2.1.70"], {}, [-5479, 1]),
        (["01/02/1970", "03/01/1970"], {"day_first": False, "standardise": False}, [1, 59]),
    ],
)
def test_numbers_by_hand(cells, settings, values):
    text = "site;a;outcome\n" + "".join(f"{at};{cell};{at % 2}\n" for at, cell in enumerate(cells))
    data = of_text(text, test_share=0, **{"standardise": False} | settings)
    assert [x[0, 0].item() for x, _ in data.train.values()] == pytest.approx(values)


def test_an_inch_mark_is_no_quote():
    data = of_text(CSV.replace("never", '5" nail'))
    assert 'smoker = 5" nail' in data.preprocessing.names
    assert sum(len(y) for half in (data.train, data.test) for _, y in half.values()) == len(TABLE)


def test_rows_with_no_label_are_left_out_with_a_warning():
    with pytest.warns(UserWarning) as caught:
        assert_is_clean(of_text(CSV + "\nTotal,9000,,,,120\nSource: the study office\n"))
    assert "row 123, which starts with 'Total'" in str(caught[0].message) and "1, first row 124" in str(
        caught[1].message
    )


def test_a_label_that_one_row_has_is_pointed_out():
    with pytest.warns(UserWarning, match="row 9 alone has the label 'ilk'"):
        of_text(with_cell(9, 5, "ilk"))


def test_names_in_mixed_case_are_one_unless_told_otherwise():
    mixed = CSV.replace("Basel", "BASEL ", 3).replace("ill", "Ill", 4).replace("never", "NEVER", 9)
    with pytest.warns(UserWarning, match="spellings such as"):
        data = of_text(mixed)
    assert_is_clean(data)
    assert (data.classes, next(iter(data.train))) == (["ill", "well"], "Basel")
    assert len(of_text(mixed, match_case=True).train) == 4


def test_what_only_identifies_rows_is_not_learnt_from():
    table = TABLE.sort("outcome").with_columns(patient_id=pl.row_index(), note=pl.row_index().cast(pl.String) + " x")
    table = table.with_columns(mass_index=pl.row_index() / 7, lipid=pl.row_index() % 9, entry=pl.row_index() + 7)
    with pytest.warns(UserWarning, match="left out") as caught:
        names = of_text(table.write_csv()).preprocessing.names
    assert ["patient_id" in str(caught[0].message), "note" in str(caught[1].message)] == [True, True]
    assert names[:4] == ["age", "lipid", "mass_index", "seen"]
    assert of_text(table.write_csv(), features="patient_id").shape == (1,)


def test_codes_can_be_categories():
    data = of_text(TABLE.with_columns(ward=pl.col("age") % 3).write_csv(), features="ward", categorical="Ward")
    assert data.preprocessing.names == ["ward = 0", "ward = 1", "ward = 2"]


def test_a_label_with_fractions_is_regression_on_a_standard_scale():
    with pytest.warns(UserWarning, match="no 'weight'"):
        data = of_text(GERMAN, label="weight")
    y = torch.cat([y for _, y in data.train.values()])
    assert (data.task, data.outputs, data.loss) == ("regression", 1, "mse")
    assert (y.mean().item(), y.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-5)
    assert set(data.scale.undo(y).flatten().round(decimals=2).tolist()) <= set(TABLE["weight"])


def test_domains_group_clients_or_are_dealt_out():
    text = TABLE.with_columns(language=pl.col("site").replace_strict({"Genève": "fr"}, default="de")).write_csv()
    assert of_text(text, domain="language").domains == {"Basel": "de", "Genève": "fr", "Zürich": "de"}
    dealt = of_text(text, client=None, domain="language", partition=fw.Iid(clients=2))
    assert dealt.domains == {"de/0": "de", "de/1": "de", "fr/0": "fr", "fr/1": "fr"}
    with pytest.raises(ValueError, match="has rows of the domains"):
        of_text(text, client="language", domain="site")


def test_the_four_hospitals():
    data = load(shared_data("heart_disease_4sites.csv"), label="disease", test_share=0)
    found = {site: (len(y), int(y.sum())) for site, (_, y) in data.train.items()}
    assert found == {"cleveland": (303, 139), "hungarian": (294, 106), "switzerland": (123, 115), "va": (200, 149)}
