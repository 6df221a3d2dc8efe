"""Tables as people save them."""

import csv
import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lstmext import InputError
from lstmext.io.tables import dates
from lstmext.io.tables.assembling import Wanted, table_of
from lstmext.io.tables.files import sheet_of
from lstmext.io.tables.writing import write_csv
from lstmext.options import options_of

CLEAN = "Date,Close,Volume\n2024-01-30,1201.5,3000\n2024-01-31,-2.25,41000\n2024-02-01,0.125,5\n"
VALUES = [[1201.5, 3000], [-2.25, 41000], [0.125, 5]]
DATES = ["2024-01-30", "2024-01-31", "2024-02-01"]
HEADER, *ROWS = CLEAN.splitlines()
BODY = "\n".join(ROWS)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")

pytestmark = pytest.mark.filterwarnings("error")


def read_table(path, width, **options):
    (
        table := table_of(sheet_of(str(path), options.get("decimal")), Wanted([width], (), options_of(options)))
    ).check_read()
    return table


@pytest.fixture
def read(tmp_path):
    def read(text, width=2, name="t.CSV", **options):
        (path := tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(path, width, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        EUROPEAN,
        EUROPEAN.replace(";", "\t"),
        EUROPEAN.replace("1201", "1.201").replace("3000", "3.000").replace("41000", "41.000"),
        EUROPEAN.replace("1201", "1\u00a0201").replace("-2,", "\u22122,"),
        CLEAN.replace("1201.5", '"$1,201.5"').replace("3000", '"3,000"').replace("0.125", "1.25E-01"),
        CLEAN.replace("-2.25", "(2.25)"),
        CLEAN.replace("-2.25", "2.25-"),
        "sep=;\n" + EUROPEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n\n  \n,,\n"),
        CLEAN.replace("\n", ",\n"),
        f"index,{HEADER}" + "".join(f"\n{number},{row}," for number, row in enumerate(ROWS)),
        "Prices, 2024\n\n" + CLEAN,
        "Daily prices;;\n" + EUROPEAN,
        "Station,1234\nExported,2024-03-01\n" + CLEAN,
        BODY,
        "Daily prices\n" + BODY,
        "Date,2023,2024\n" + BODY,
        pd.read_csv(io.StringIO(CLEAN)).to_csv(),
        pd.read_csv(io.StringIO(CLEAN)).reset_index().to_csv(quoting=csv.QUOTE_ALL),
        HEADER + "".join(f"\n{number},{row}" for number, row in enumerate(ROWS, 1)),
        "\n".join([HEADER, *ROWS[::-1]]),
        "\n".join([HEADER, ROWS[1], ROWS[2], ROWS[0]]),
        f"{HEADER}\n,USD,shares\n{BODY}",
        f"Price,Close,Volume\nTicker,ABC,ABC\nDate,,\n{BODY}",
        f"{HEADER}\n,-,-\n{BODY}",
        CLEAN.encode("utf-16"),
        CLEAN.replace("Close", "Clôture à Paris").encode("cp1252"),
        CLEAN.replace("Close", "收盘价格").replace("Volume", "成交数量").encode("gbk"),
        pytest.param(CLEAN.replace("Volume", "Volume,Note").replace("3000", "3000," + "x" * 200_000), id="a long line"),
    ],
)
def test_a_table_as_it_was_saved_is_the_clean_one(read, text):
    table = read(text)
    assert (table.values.tolist(), list(table.times.labels)) == (VALUES, DATES)


def test_spaces_and_a_workbook(read, tmp_path):
    assert read(CLEAN.replace(",", "   ").replace("\n", " \n "), name="t.dat").values.tolist() == VALUES
    frame = pd.read_csv(io.StringIO(CLEAN), parse_dates=["Date"])
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["prices"]}).to_excel(book, sheet_name="notes")
        frame.to_excel(book, sheet_name="data", index=False, startrow=2)
    assert (read_table(path, 2).values.tolist(), list(read_table(path, 2).times.labels)) == (VALUES, DATES)
    with pytest.raises(InputError, match=r"no \.xlsx workbook"):
        read(CLEAN, name="t.xlsx")


def test_a_decimal_mark_leaves_a_workbooks_numbers_as_they_are(tmp_path):
    pd.DataFrame({"v": [1.234, 2.345, 3.456]}).to_excel(path := tmp_path / "t.xlsx", index=False)
    assert read_table(path, 1, decimal=",").values[:, 0].tolist() == [1.234, 2.345, 3.456]


def test_a_header_of_several_rows_is_named_by_its_words_together(read):
    text = f"Price,Close,Close\nTicker,AAA,BBB\nDate,,\n{BODY}"
    assert read(text, 1, columns="Close BBB").values[:, 0].tolist() == [3000, 41000, 5]
    with pytest.raises(InputError, match="name one of Close AAA, Close BBB"):
        read(text, 1, columns="Close")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN + "Total,1199.375,44005", "row 5, 'Total', was left out"),
        (CLEAN + "Total 2024,1199.375,44005", "row 5, 'Total 2024', was left out"),
        (CLEAN + "\nSource: the exchange", "row 6, 'Source: the exchange', was left out"),
    ],
)
def test_rows_that_are_left_out_are_told(read, text, words):
    with pytest.warns(UserWarning, match=words):
        table = read(text, columns=["close", " VOLUME"])
    assert table.values.tolist() == VALUES and table.times.name == "Date"


@pytest.mark.parametrize(
    "text", ["v\n1.5\n2\n", "1.5\n\n2", "v\n1,5\n2\n", "v\n1,5\n2,0\n", ",v\n7,1.5\n9,2", "0,1.5\n1,2"]
)
def test_one_column(read, text):
    table = read(text, 1)
    assert table.values.tolist() == [[1.5], [2]] and table.times is None


@pytest.mark.parametrize(
    ("text", "column", "words"),
    [
        ("t,v\n1,1\n2,5\nSumme,6", "v", "row 4 begins with 'Summe', unlike the others"),
        ("Month,v\nJan,1\nFeb,5\n,6", "v", "row 4 begins with '', unlike the others"),
        ("Date,v\n2024-01-01,1\n2024-01-02,5\nRows: 2,2", "v", "row 4 begins with 'Rows: 2'"),
        ("a,b,c\n1,2,3\n4,6\n7,8,9", "b", "row 3 has 2 cells, but the table has 3"),
        (pd.Series([0.5, 1.5, 2.5]).to_csv(index=False), "A", "row 1 has whole numbers above fractions"),
        ("t\tv\n1\t987\n2\t1.234", "v", "1.234 is ambiguous"),
    ],
)
def test_what_may_be_misread_is_refused(read, text, column, words):
    with pytest.raises(InputError, match=words):
        read(text, 1, columns=column)


def test_a_year_can_name_a_column_beside_months(read):
    table = read("Month,2020\nJan,5\nFeb,6", 1)
    assert (table.names, table.values.tolist()) == (["2020"], [[5], [6]])


def test_the_names_that_pandas_gives_are_no_data(read):
    assert read("sample,400,410\n1,0.5,0.25\n2,0.5,0.25", 1, columns="410").values.tolist() == [[0.25]] * 2
    assert read(pd.DataFrame(VALUES).to_csv(index=False)).values.tolist() == VALUES
    assert read(pd.DataFrame(VALUES).to_csv()).values.tolist() == VALUES
    assert read("0,1\n1,0\n1,1").values.tolist() == [[0, 1], [1, 0], [1, 1]]


def test_columns_without_a_header_go_by_letters(read):
    assert read(BODY, columns=["c", "B"]).values.tolist() == [row[::-1] for row in VALUES]


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("", {}, "the file is empty"),
        (",,\n,,", {}, "all its cells are empty"),
        (HEADER, {}, "no rows of numbers"),
        (np.random.default_rng(0).bytes(999), {}, "not text"),
        ("version https://git-lfs.github.com/spec/v1\nsize 12", {}, "Git LFS"),
        (CLEAN, {"width": 1}, "2 numeric columns: Close, Volume; name those to use"),
        (CLEAN, {"columns": ["Close"]}, "takes 2 features, but the columns named are Close"),
        (BODY, {"columns": ["Close", "Volume"]}, "no column 'Close'.*no header"),
        (CLEAN.replace("Volume", "CLOSE"), {"width": 1, "columns": "close"}, "2 columns are called 'close'"),
        (CLEAN.replace("-2.25", ""), {}, "row 3 of column Close has no value"),
        (CLEAN.replace("1201.5", "n/a"), {}, "row 2 of column Close has no value"),
        (CLEAN.replace("1201.5,3000", "shut,shut"), {}, "row 2 of column Close holds 'shut'"),
        ("\n\n" + CLEAN.replace(",5", ",inf"), {}, "row 6 of column Volume has no value"),
        ('v\n1\n""\n2', {"width": 1}, "row 3 of column v has no value"),
        ("name,v\na,NaN\nb,1\nc,2", {"width": 1}, "row 2 of column v has no value"),
        ("name,v\na,\nb,1\nc,2", {"width": 1}, "row 2 of column v has no value"),
        ("v\nNaN\n1\n2", {"width": 1}, "row 2 of column v has no value"),
        ("v\n1\n2\nend", {"width": 1}, "row 4 of column v holds 'end'"),
        (CLEAN + "Summe,1199.375,44005", {}, "row 5 begins with 'Summe'"),
        (CLEAN + CLEAN, {}, "row 5 of column Close holds 'Close'"),
        (CLEAN.replace("41000", "41,000"), {}, "row 3 has 4 cells, but the table has 3 columns"),
        ("Date,v\n2024-01-01,7,5\n2024-01-02,8,5", {"width": 1}, "row 2 has 3 cells"),
        (
            EUROPEAN.replace("2,25", "2.25"),
            {},
            "row 3 of column Close holds '-2.25', but the column's decimal mark is ','",
        ),
        ("a\tb\n1,234\t5\n2,345\t6", {}, "column a, 1,234 is ambiguous"),
        (CLEAN.replace("2024-01-31", '"2024-01-31'), {}, "quote that is not closed"),
        ('a,b,note\n1,2,"open\n3,4,shut\n', {}, "quote that is not closed"),
    ],
)
def test_a_refusal_names_its_cause(read, text, options, words):
    with pytest.raises(InputError, match=words):
        read(text, **options)


def test_the_decimal_mark_can_be_given_or_comes_late(read):
    assert read("a\tb\n1,234\t5", decimal=",").values.tolist() == [[1.234, 5]]
    assert read("a\tb\n1,234\t5", decimal=".").values.tolist() == [[1234, 5]]
    assert read("1,5\n2,25", 1, decimal=",").values.tolist() == [[1.5], [2.25]]
    assert read("a;b\n1,234;5").values.tolist() == [[1.234, 5]]
    assert read("a;b\n" + "0;1\n" * 999 + "0,5;1").values[-1].tolist() == [0.5, 1]
    assert read("rain\n" + "0\n" * 999 + "0,5", 1).values[-1].tolist() == [0.5]


@given(
    st.lists(st.tuples(*[st.floats(-1e9, 1e9)] * 2), min_size=1, max_size=9),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ","), (",", ",")]),
    *[st.booleans()] * 3,
)
def test_whatever_pandas_writes(read, rows, marks, header, index, dated):
    frame = pd.DataFrame([(0.5, 0.25), *rows], columns=["a", "b"])
    frame.index = pd.date_range("2020-02-27", periods=len(frame)) if dated else frame.index
    values = read(frame.to_csv(sep=marks[0], decimal=marks[1], header=header, index=index)).values
    np.testing.assert_allclose(values, frame, rtol=1e-15, atol=1e-15)  # pandas 2 may miss the last bit


def test_parquet(tmp_path):
    pd.read_csv(io.StringIO(CLEAN), index_col=0, parse_dates=True).to_parquet(path := str(tmp_path / "t.parquet"))
    table = read_table(path, 2)
    assert table.values.tolist() == VALUES and list(pd.Index(table.times.labels).astype(str)) == DATES
    pd.DataFrame({"v": [1, 2]}, pd.Index([1999, 2000], name="Year")).to_parquet(path)
    assert list(read_table(path, 1).times.labels) == [1999, 2000]
    (tmp_path / "t.parquet").write_text(CLEAN)
    with pytest.raises(InputError, match=r"no \.parquet table"):
        read_table(path, 2)


def dated(labels, name="Date"):
    return pd.DataFrame({name: labels, "v": np.arange(len(labels)) + 0.5}).to_csv(index=False)


def next_date(table, steps=1):
    ahead = table.times.following(table.series[0], steps, as_written=False)
    return ahead and ahead[0][-1]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d %b %Y",
        "%Y%m%d",
        "%m/%d/%y",
        "%d-%m-%y",
        "%m/%d/%y %H:%M",
        "%m/%d/%Y %I:%M %p",
    ],
)
def test_dates_that_run_backwards_are_put_in_order(read, form):
    labels = pd.date_range("2024-01-05", periods=40).strftime(form)
    table = read(dated(labels[::-1]), 1)
    assert table.values[:, 0].tolist() == list(np.arange(40)[::-1] + 0.5) and next_date(table, 2) == "2024-02-15"


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [
        (["2024-10", "2024-11", "2024-12"], "2025-01-01"),
        (["2023-12-31", "2024-01-31", "2024-02-29"], "2024-03-31"),
        (["2024-07-01", "2024-07-02", "2024-07-03", "2024-07-05"], "2024-07-08"),
        (["2024-11-03 22:00-05:00", "2024-11-03 22:30-05:00", "2024-11-03 23:00-05:00"], "2024-11-03 23:30:00-05:00"),
        (["2024-01-01", "2024-01-09", "2024-01-30"], None),
        (["01/01/2024", "01/02/2024", "01/03/2024"], None),
    ],
)
def test_the_next_date(read, labels, wanted):
    assert next_date(read(dated(labels), 1)) == wanted


@pytest.mark.parametrize(
    ("name", "labels"),
    [("Date", ["May 02, 2020", "Apr 30, 2020"]), ("timestamp", ["1700000060", "1700000000"]), ("cycle", [2, 1])],
)
def test_other_times_that_run_backwards(read, name, labels):
    assert read(dated(labels, name), 1).values.tolist() == [[1.5], [0.5]]
    assert read(dated(labels, name), 1, keep_order=True).values.tolist() == [[0.5], [1.5]]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("Date", "12/30/68|12/31/68|01/01/69"),
        ("Month", "Dec-49|Jan-50|Feb-50"),
        ("Date", "2009 Q3|2009 Q4|2010 Q1"),
        ("Date", "Q3 2009|Q4 2009|Q1 2010"),
        ("Date", "2009M11|2009M12|2010M01"),
        ("Date", "2004 Nov|2004 Dec|2005 Jan"),
        ("Date", "2000年02月28日|2000年02月29日|2000年03月01日"),
        ("Date", "Sat Dec 30 10:00:00 2023|Sun Dec 31 10:00:00 2023|Mon Jan 01 10:00:00 2024"),
        ("Date", "2023-11-04 00:00:00 UTC|2023-11-05 00:00:00 UTC|2023-11-06 00:00:00 UTC"),
        ("Date", "2023-11-04 23:00|2023-11-04 24:00|2023-11-05 01:00"),
        ("Date", "14.03.2024 23:00|15.03.2024|15.03.2024 01:00"),
        ("year,month,day", "99,12,30|99,12,31|0,1,1"),
        ("year,quarter", "2009,3|2009,4|2010,1"),
        ("Year,Week", "2020,52|2020,53|2021,1"),
        ("YEAR,DOY", "2020,365|2020,366|2021,1"),
        ("Date,Hour", "2024-01-01,2300|2024-01-01,2400|2024-01-02,0100"),
        ("Date,hour,min", "2024-01-01,0,0|2024-01-01,0,30|2024-01-01,1,0"),
        ("Date,Time", "14/03/2004,18.00.00|14/03/2004,19.00.00|15/03/2004,00.00.00"),
        ("Shipped,Ordered", "2024-01-09,2024-01-01|2024-01-04,2024-01-02|2024-01-06,2024-01-03"),
    ],
)
def test_times_in_any_form_run_forwards(read, header, rows):
    lines = [f"{row},{number}.5" for number, row in enumerate(rows.split("|"))]
    for order in (lines, lines[::-1]):
        assert read("\n".join([f"{header},v", *order]), 1, columns="v").values.tolist() == [[0.5], [1.5], [2.5]]


def test_a_fiscal_year_keeps_its_order(read):
    lines = [f"{2020 + month // 12},{(month + 3) % 12 + 1},{month}.5" for month in range(15)]
    assert (np.diff(read("\n".join(["Year,Month,v", *lines]), 1).values[:, 0]) == 1).all()


def test_a_series_may_be_called_total(read):
    assert len(read("id,Date,v\na,2024-01-01,.5\nTotal,2024-01-01,.5", 1, id="id").series) == 2


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("T (°C)", "cp1252"),
        ("Température", "cp1252"),
        ("收盘价", "gbk"),
        ("売上高", "cp932"),
        ("Объем продаж", "cp1251"),
    ],
)
def test_a_name_is_found_in_any_encoding(read, name, encoding):
    text = f"{name},other\n" + "1.25,2.5\n" * 500
    assert read(text.encode(encoding), 1, columns=name).values[0] == 1.25


def test_a_date_in_several_columns(read):
    text = "year,month,day,hour,v\n2024,1,2,0,3.5\n2024,1,1,23,2.5\n2023,12,31,23,1.5"
    assert read(text, 1).values.tolist() == [[1.5], [2.5], [3.5]]
    assert read(text.replace("1,1,23", "1,2,1"), 1).values.tolist() == [[1.5], [3.5], [2.5]]


@pytest.mark.parametrize(("name", "times"), [("Date", DATES), ("cycle", [1, 2, 3])])
def test_a_time_that_repeats_names_the_column_of_the_series(read, name, times):
    frame = pd.DataFrame({"v": np.arange(6) / 8, name: np.repeat(times, 2), "unit": [10, 9] * 3})
    with pytest.raises(InputError, match=f"row 3 repeats the {name}.*--id unit"):
        read(frame.to_csv(index=False), 1, columns="v")
    table = read(frame.to_csv(index=False), 1, id="unit")
    assert (list(table.ids["unit"]), list(table.values[:, 0] * 8)) == (["9", "10"], [1, 3, 5, 0, 2, 4])


def test_an_id_that_is_spelt_two_ways_is_refused(read):
    with pytest.raises(InputError, match="may be one series"):
        read("t,s,v\n1,north,.5\n2,North,.5\n3,north,.5", 1, id="s")
    assert len(read("t,s,v\n1,\u00e9,.5\n2,e\u0301,.5", 1, id="s").series) == 1
    assert len(read("t,s,v\n1,aB,.5\n1,Ab,.5", 1, id="s").series) == 2


@pytest.mark.parametrize(("fill", "wanted"), [("linear", [1, 2, 3, 4, 7, 8]), ("last", [1, 1, 1, 4, 7, 8])])
def test_gaps_are_filled_within_a_series(read, fill, wanted):
    text = "s,v\na,1\na,\na,n/a\na,4\nb,7\nb,8"
    assert read(text, 1, id="s", fill=fill).values[:, 0].tolist() == wanted
    with pytest.raises(InputError, match="row 6 of column v has no value"):
        read(text.replace("7", ""), 1, id="s", fill=fill)


def test_reading_dates_hides_no_warning_of_another_thread(monkeypatch, read):
    def guess(*_, **__):
        with ThreadPoolExecutor() as pool:
            pool.submit(warnings.warn, "of another file").result()

    monkeypatch.setattr(dates, "guess_datetime_format", guess)
    with pytest.warns(UserWarning, match="of another file"):
        read(dated(["1/2/2024"]), 1)


def test_the_end_of_summer_time_does_not_run_backwards(read):
    assert read(dated(["2024-11-03 01:30-04:00", "2024-11-03 01:00-05:00"]), 1).values.tolist() == [[0.5], [1.5]]


def test_text_stays_text_and_numbers_keep_their_bits():
    labels, y = ["=1+1", "@A1", "+x", "-5", "a\r=b", 'é,"'], np.float32([[0.1], [1e-30], [np.nan], [3], [1 / 3], [5]])
    frame = pd.DataFrame({"=name": labels, "y": y[:, 0]})
    write_csv(file := io.BytesIO(), "out.csv", [frame[:2], frame[2:]])
    header, *rows = csv.reader(io.StringIO(file.getvalue().decode(), newline=""))
    assert header == ["'=name", "y"] and [row[0] for row in rows] == ["'=1+1", "'@A1", "'+x", "-5", "a\n=b", 'é,"']
    np.testing.assert_array_equal(np.float32([[row[1] or "nan"] for row in rows]), y)
