import matplotlib.image

from examples import digits


def test_the_demo_learns_and_plots(tmp_path, capsys):
    plot = tmp_path / "new folder" / "loss.png"
    assert digits.main(plot) > 0.95
    assert matplotlib.image.imread(plot).std() > 0.05
    assert "100%" in capsys.readouterr().err
