"""JUnit reports, checked as they are read."""

from xml.etree import ElementTree

from tests.support.models import ROOT, missing


def read_junit(data):
    """The root of a well-formed report that has properties only where Jenkins's schema allows them."""
    root = ElementTree.fromstring(data)
    assert not root.findall(".//testcase/properties") and "skipped" not in root.attrib
    return root


def properties(element):
    return {p.get("name"): p.get("value") for p in element.iter("property")}


def jenkins_schema():
    import xmlschema

    if not (path := ROOT / ".venv/junit-10.xsd").exists():
        missing("the JUnit schema is missing; run `make setup`")
    return xmlschema.XMLSchema(path)
