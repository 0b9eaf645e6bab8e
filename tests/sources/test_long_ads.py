"""The line-by-line reader gives what HTCondor's parser gives for the whole record."""

import classad2
import pytest

from condormeter.settings.ad_options import AdOptions
from condormeter.sources.ad_values import evaluate, read_values
from condormeter.sources.ads import AdReader
from condormeter.sources.files.input_file import InputFile
from condormeter.sources.files.long_ads import LongAdReader
from dev.record import recorded

ODD_LINES = r"""
RequestCpus = ifThenElse(MY.Wide, Cores[1], 1)
Cores = { 2, Four }
Four = 2 + 2
wide = TRUE
RequestMemory = eval(strcat("Fo", "ur")) * 100
RequestDisk = Loop
Loop = RequestDisk
  ExitCode=10
JobBatchName = "a \"b\" c\d"
Owner = "zoë"
Cmd = "/Expr(1)/"
RemoteUserCpu = 1.5E+03
RemoteSysCpu = -0.5
DiskUsage = 99999999999999999999
NumHolds = -3
"""


def read(tmp_path, records, wanted, kept=()):
    (path := tmp_path / "history").write_text("".join(f"{record.strip()}\n*** Offset = 0\n" for record in records))
    return list(LongAdReader(wanted, kept).read(InputFile(path), has_banners=True))


@pytest.mark.parametrize("version", ["23", "25"])
def test_values_are_those_of_the_whole_ad(tmp_path, version):
    wanted = AdReader(AdOptions()).wanted
    records = [record.partition("\n")[2] for record in f"\n{recorded(version, 'history')}".split("\n*** ")[:-1]]
    records += [f"{records[0]}{ODD_LINES}", *(f"{records[0]}\n{line}" for line in ODD_LINES.splitlines()[1:])]
    for text, record in zip(records, read(tmp_path, records, wanted), strict=True):
        whole = read_values(classad2.parseOne(text, classad2.ParserType.Old), wanted)
        assert {name: record.values.get(name) for name in wanted} == {name: whole.get(name) for name in wanted}


def test_a_sites_expression_finds_what_its_attributes_refer_to(tmp_path):
    records = [ODD_LINES, ODD_LINES.replace("2 + 2", "2 + 3")]
    doubled = classad2.ExprTree("RequestCpus * 2")
    assert [evaluate(record.ad, doubled) for record in read(tmp_path, records, frozenset(), ["requestcpus"])] == [8, 10]
