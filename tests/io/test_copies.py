from mmprep.io.copies import LocalCopies


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("??/*"))


def test_fetched_files_share_the_limit_and_stay_readable_once_evicted(tmp_path):
    copies = LocalCopies(bytes(tmp_path), max_bytes=1000)
    opened = [copies.open_or_fetch(bytes([n]), lambda target, n=n: target.write(bytes([n]) * 300)) for n in range(9)]
    assert 300 <= stored_bytes(tmp_path) <= 1000
    assert [file.read() for file in opened] == [bytes([n]) * 300 for n in range(9)]
    assert copies.read(bytes([8]), 300) is not None and copies.read(bytes([0]), 300) is None


def test_a_file_over_the_limit_is_fetched_once_and_gives_way_to_the_next(tmp_path):
    copies, fetches = LocalCopies(bytes(tmp_path), max_bytes=1000), []
    for _ in range(2):
        with copies.open_or_fetch(b"large", lambda target: fetches.append(target.write(bytes(5000)))) as file:
            assert file.read() == bytes(5000)
    copies.keep({b"small": b"abc"})
    assert fetches == [5000] and stored_bytes(tmp_path) == 3
