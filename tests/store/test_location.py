import pytest

from orlop.model.errors import Invalid
from orlop.store.zookeeper import parse_location


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("zk://a,b:2182,a/orlop", "zk://a:2181,b:2182/orlop"),
        (" zk://me:secret@zk-1.example.com., [::1]:9/x/y/\n", "zk://zk-1.example.com.:2181,[::1]:9/x/y"),
        ("zk+tls://10.0.0.1/orlop", "zk+tls://10.0.0.1:2181/orlop"),
    ],
)
def test_an_address_is_shown_whole_and_without_its_login(text, shown):
    assert str(parse_location(text)) == shown
    assert "secret" not in repr(parse_location(text))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a,b/orlop", "zk://HOST1"),
        ("etcd://me:secret@a/orlop", "zk://HOST1"),
        ("zk://me:secret@a", "a path of its own"),
        ("zk://a/zookeeper/x", "a path of its own"),
        ("zk://a/x/../y", "a path of its own"),
        ("zk://a,,b/x", "HOST:PORT"),
        ("zk://a..b/x", "HOST:PORT"),
        ("zk://a:70000/x", "HOST:PORT"),
        ("zk://" + "a" * 10_000 + "!/x", "HOST:PORT"),
        ("zk://secret@a/x", "USER:PASSWORD"),
        ("zk://a/x?password=secret", "takes only"),
        ("zk://a/x?ca=ca.pem", "zk\\+tls"),
        ("zk://a/x?auth=/no/such", "cannot read /no/such"),
        ("zk+tls://a/x?ca=/no/such", "cannot read /no/such"),
        (f"zk+tls://a/x?cert={__file__}", "must be PEM"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_address_is_refused_with_the_cause_and_no_password(text, said):
    with pytest.raises(Invalid, match=said) as refusal:
        parse_location(text)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_login_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "login").write_bytes("me:s\u00e9same \r\n\r\n".encode(encoding))
    assert parse_location(f"zk://a/x?auth={tmp_path}/login").login == "me:s\u00e9same"
