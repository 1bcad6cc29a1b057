"""The report of `profile`: that of a run, or else that of watching, with what was seen of the script."""

from dataclasses import replace

from audiobench.analysis.analysis import Analysis
from audiobench.findings.account import device_labels
from audiobench.findings.cache import cache_sentence
from audiobench.findings.script import files_label, script_labels
from audiobench.findings.units import count
from audiobench.report.account import account_labels, account_sections, account_table
from audiobench.report.document import Document, Findings, Labels, Part, Table
from audiobench.report.hotspots import hotspots_section, hotspots_table
from audiobench.report.run import run_document
from audiobench.report.shared import closing_sections
from audiobench.report.watch import UNSEEN, watched_parts, watched_title
from audiobench.result.records import ProfileRecord
from audiobench.result.script import FileChanges

LISTED_FILES = 200
LEAST_STEPS = 5  # fewer say nothing of a loop's waits


def profile_document(result: ProfileRecord) -> Document:
    # The script has printed its own traceback in the terminal.
    closing = closing_sections(result, tracebacks_in_terminal=False)
    labels = [*account_labels(result), *script_labels(result.script, result.summary), *files_label(result.files)]
    of_account = account_sections(result)
    of_script = {"The script's loaders": _loaders(result), "The script's files": files_section(result.files)}
    if run := result.as_run():
        analysis = Analysis(run.timings)
        document = run_document(run, [*device_labels(analysis), *labels])
        lead = document.lead
        if run.summary.verdict != "data_bound":
            lead += f" {cache_sentence(analysis, result.script)}"
        sections = {name: parts for name, parts in document.sections.items() if name not in closing}
        return replace(
            document,
            lead=lead.rstrip(),
            summary=[*account_table(result.account), *document.summary],
            sections={**of_account, **sections, **of_script, **closing},
        )
    title = "No verdict: nothing could be measured."
    lead = ""
    summary = list[Part]()
    if result.watched and result.watched.steps >= LEAST_STEPS:
        title = watched_title(result.watched)
        summary = watched_parts(result.watched)
        lead = "Too few steps were timed for a verdict."
        labels += UNSEEN
    sections = {
        "Findings": [Findings(result.findings)] if result.findings else [],
        "Hotspots": hotspots_section(result.hotspots),
        **of_account,
        **of_script,
    }
    return Document(title, lead, [*summary, *hotspots_table(result.hotspots), Labels(labels)], sections | closing)


def _loaders(result: ProfileRecord) -> list[Part]:
    rows = [
        (
            loader.number,
            loader.kind,
            loader.site,
            "" if loader.workers is None else loader.workers,
            count(loader.batches, "batch"),
        )
        for loader in result.script.loaders
    ]
    return [Table(["Number", "Loader", "Iterated at", "Workers", "The script took"], rows)] if rows else []


def files_section(files: FileChanges) -> list[Part]:
    """List what became of each file that a script changed."""
    fates = dict.fromkeys(files.moved, "moved") | dict.fromkeys(files.left, "left")
    for path in files.restored:
        fates[path] = "put back; the script's version moved" if path in fates else "put back"
    if not fates:
        return []
    meaning = (
        "What moved is under files/ in the report's folder. A file was left if it is new from start-up, or if another "
        "program changed it too; any original that differs is then under originals/."
    )
    rest = [f"result.json lists all {len(fates):,}."] if len(fates) > LISTED_FILES else []
    return [Table(["File", "What became of it"], sorted(fates.items())[:LISTED_FILES]), meaning, *rest]
