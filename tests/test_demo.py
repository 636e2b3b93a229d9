from tests.rigs.demo import report_differences


def test_the_demo_fails_when_a_token_differs(capsys):
    plain = {"prose": [[1, 2, 3], [4, 5, 6]]}
    assert report_differences({"plain": plain, "ours": plain}) == 0
    assert report_differences({"plain": plain, "ours": {"prose": [[1, 2, 3], [4, 9, 6]]}}) == 1
    assert "ours differs from plain on prose, request 1, at token 1" in capsys.readouterr().out
    assert report_differences({"plain": plain, "ours": {"prose": [[1, 2], [4, 5, 6]]}}) == 1
