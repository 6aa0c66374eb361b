"""Tables as people save them give the clean table's episodes, or an error that names the cell."""

import gzip

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from sb3_marl.datasets.tables import sources
from sb3_marl.imitation import Demonstrations, Trajectory, record_demonstrations
from tests.games import Game, noise

CLEAN = """day,time,unit,load,price,power,profit,done
1,0,unit_2,1.5,0.25,3.5,-1.0,false
1,0,unit_10,2.5,0.25,4.0,-2.0,false
1,1,unit_2,1234.5,0.5,0.0,0.5,false
1,2,unit_2,3.5,0.75,22.0,1.5,true
1,2,unit_10,4.5,0.75,1.0,2.5,false
2,0,unit_10,5.5,1.0,2.0,3.0,false
"""
COLUMNS = {"episode": "day", "step": "time", "agent": "unit", "observation": ["load", "price"], "action": "power"}
COLUMNS |= {"reward": "profit", "terminated": "done"}
#: Observations, actions, rewards, terminations and steps.
EPISODES = [
    {
        "unit_2": (
            [[1.5, 0.25], [1234.5, 0.5], [3.5, 0.75]],
            [[3.5], [0.0], [22.0]],
            [-1.0, 0.5, 1.5],
            [False, False, True],
            [0, 1, 2],
        ),
        "unit_10": ([[2.5, 0.25], [4.5, 0.75]], [[4.0], [1.0]], [-2.0, 2.5], [False, False], [0, 2]),
    },
    {"unit_10": ([[5.5, 1.0]], [[2.0]], [3.0], [False], [0])},
]
HEADER, *ROWS = CLEAN.splitlines()


def plain(logs):
    return [
        {
            agent: tuple(part.tolist() for part in (*own, own.rewards, own.terminated, own.steps))
            for agent, own in episode.items()
        }
        for episode in logs.episodes
    ]


def with_cells(column, cells, text=CLEAN):
    """The table with other text in one column."""
    rows = [line.split(",") for line in text.splitlines()]
    for row, cell in zip(rows[1:], cells, strict=True):
        row[rows[0].index(column)] = cell
    return "\n".join(map(",".join, rows))


def with_times(first, second, third):
    return with_cells("time", [first, first, second, third, third, first])


@pytest.fixture(params=[2**19, 16], ids=["one chunk", "two rows a chunk"])
def read(tmp_path, request, monkeypatch):
    monkeypatch.setattr(sources, "CELLS_PER_CHUNK", request.param)

    def read(content, name="plant.csv", **changes):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Demonstrations.from_table(tmp_path / name, **COLUMNS | changes)

    return read


GERMAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "decimal commas": GERMAN,
    "quoted decimal commas": '"' + GERMAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands with points": GERMAN.replace("1234,5", "1.234,5"),
    "thousands with spaces": GERMAN.replace("1234,5", "1\N{NO-BREAK SPACE}234,5"),
    "minus signs": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "headers": CLEAN.replace(HEADER, " Day ,TIME,Unit, load,Price,Power ,PROFIT,Done"),
    "title": 'Plant "7, export by day\n\n' + CLEAN,
    "empty rows": "\n".join([HEADER, "", *ROWS[:2], ",,,,,,,", " ", "", "", *ROWS[2:], "", ""]),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "shuffled": "\n".join([HEADER, *(ROWS[index] for index in (4, 5, 2, 1, 3, 0))]),
    "other flags": with_cells("done", ["No", "0", "FALSE", "Yes", "no", "0"]),
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "cp1252": ("Zähler in °C\n" + CLEAN).encode("cp1252"),
    "steps that sort as numbers": with_times("9", "10", "100.5"),
    "iso dates": with_times("2024-12-31 23:50", "2025-01-01T00:00:00", "2025-01-02"),
    "summer time ends": with_times("2024-10-27T02:30+02:00", "2024-10-27T02:00+01:00", "2024-10-27T02:30+01:00"),
    "day first": with_times("02.01.2024", "13.01.2024", "01.02.2024"),
    "month first": with_times("1/2/24 9:00 AM", "1/2/24 1:00 PM", "1/13/24 8:00 AM"),
    "times of day": with_times("9:50", "10:00", "10:10"),
    "dates as episodes": with_cells("day", ["31/12/2023"] * 5 + ["01/01/2024"]),
    "names as episodes": with_cells("day", ["run 9"] * 5 + ["run 10"]),
    "episodes that start like dates": with_cells("day", ["2026-01-01_a"] * 5 + ["2026-01-01_b"]),
    "versions as episodes": with_cells("day", ["1.0.0"] * 5 + ["1.0.1"]),
    "episodes that are equal as numbers": with_cells("day", ["1.1"] * 5 + ["1.10"]),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_a_variant_gives_the_clean_tables_episodes(read, content):
    logs = read(content)
    assert logs.agents == ["unit_2", "unit_10"]
    assert plain(logs) == EPISODES


def test_frames_and_other_files_do_too(read, tmp_path):
    assert plain(read(gzip.compress(CLEAN.encode()), "plant.csv.gz")) == EPISODES
    frame = pd.read_csv(tmp_path / "plant.csv.gz")
    frame["time"] = pd.Timestamp("2024-01-01", tz="Europe/Berlin") + pd.to_timedelta(frame["time"], unit="h")
    frame["unit"] = frame["unit"].astype("category")
    frame.set_index("time").to_parquet(tmp_path / "plant.parquet")
    for table in (frame, frame.set_index(["day", "time"]), frame.convert_dtypes(), tmp_path / "plant.parquet"):
        assert plain(Demonstrations.from_table(table, **COLUMNS)) == EPISODES


def test_times_a_moment_apart_are_not_taken_for_turns(read):
    def table(lag):
        rows = [f"1,{hour + unit * lag},unit_{unit},1,1,1,1,no" for hour in range(12) for unit in range(2)]
        return "\n".join([HEADER, *rows])

    assert read(table(0.3)).episodes[0]["unit_1"].steps.tolist() == list(range(1, 24, 2))
    with pytest.raises(ValueError, match="row 3, column 'time' is ambiguous.*after row 2. Round the times"):
        read(table(0.001))


def test_an_accent_may_come_after_the_first_mebibyte(read):
    padded = CLEAN.replace("\n2,0,", "\n2," + " " * 2**20 + "0,")
    assert read((padded + "3,0,Zähler,1,1,1,1,no\n").encode("cp1252")).agents[-1] == "Zähler"


@pytest.mark.parametrize("content", [gzip.compress(CLEAN.encode())[:-20], CLEAN], ids=["cut off", "not packed"])
def test_a_broken_gzip_file_is_named(read, content):
    with pytest.raises(ValueError, match=r"plant\.csv\.gz: it is no whole gzip file"):
        read(content, "plant.csv.gz")


def test_parts_that_are_not_named_have_the_columns_of_a_written_table(read):
    text = CLEAN.replace("profit,done", "reward,terminated")
    assert plain(read(text, reward=None, terminated=None)) == EPISODES
    assert read(text, observation=["load", "reward"], reward=None, terminated=None).column_names["reward"] == []
    assert read(CLEAN.replace("done", "mask_size"), terminated=None).column_names["action_mask"] == []


@pytest.mark.parametrize(("names", "order"), [("s_10,s_2", ["s_2", "s_10"]), ("s_load,s_age", ["s_load", "s_age"])])
def test_a_pattern_takes_numbered_columns_by_number_and_others_as_they_come(read, names, order):
    assert read(CLEAN.replace("load,price", names), observation="s_*").column_names["observation"] == order


def test_a_frames_own_numbers_and_ids_are_not_read_as_text():
    cells = pd.Series([1.125, "2,5", 3], dtype=object)
    frame = pd.DataFrame({"episode": 0, "step": range(3), "agent": "0", "observation_0": cells, "action_0": 1})
    assert Demonstrations.from_table(frame).episodes[0]["0"][0].tolist() == [[1.125], [2.5], [3]]
    assert Demonstrations.from_table(frame.assign(agent="'=x")).agents == ["'=x"]


def test_a_slice_and_an_edit_keep_the_spaces(read):
    logs = read(CLEAN, action_space=Box(0, 30, (1,)))
    assert plain(logs[1:]) == EPISODES[1:]
    del logs.episodes[0]["unit_2"]
    for each in (logs, logs[1:]):
        assert [action for _, action in each.roster.agent_spaces.values()] == [Box(0, 30, (1,))]


AMBIGUOUS_DATES = with_times("01/02/2024", "02/02/2024", "01/03/2024")
REFUSED = {
    "hole": ("Title\n\n" + CLEAN.replace("3.5,0.75", "3.5,"), "row 7, column 'price' is empty"),
    "empty column": (with_cells("price", [""] * 6), "column 'price' is empty in all rows"),
    "hole in a key": (CLEAN.replace("1,1,unit_2", "1,,unit_2"), "row 4, column 'time' is empty"),
    "short row": (CLEAN + "2,1,unit_10,5.5", "row 8, column 'done' is empty"),
    "doubled row": (CLEAN + ROWS[2], "row 8 repeats row 4 in the columns 'day', 'time', 'unit'"),
    "ambiguous date": (AMBIGUOUS_DATES, "row 2, column 'time' holds '01/02/2024', which is ambiguous.*date_format"),
    "night": (with_times("23:00", "00:00", "01:00"), "row 2, column 'time' is ambiguous.*past midnight"),
    "ambiguous episode": (with_cells("day", ["01/02/2024"] * 5 + ["02/01/2024"]), "row 2, column 'day' .*ambiguous"),
    "mixed dates": (with_times("13/01/2024", "14/01/2024", "01/15/2024"), "row 5, column 'time' holds '01/15/2024'"),
    "text as a step": (with_times("early", "noon", "late"), "row 2, column 'time' holds 'early'"),
    "text": (CLEAN.replace("22.0", "n/a"), "row 5, column 'power' holds 'n/a', which is not a number"),
    "infinity": (CLEAN.replace("22.0", "1e40"), "row 5, column 'power' holds .*infinite"),
    "two decimal marks": (GERMAN.replace("22,0", "22.5"), "row 5, column 'power' holds '22.5'.*one decimal mark"),
    "ambiguous number": (f'{HEADER}\n1,0,a,"1,234",1,2,3,0', "row 2, column 'load' holds '1,234', which is ambiguous"),
    "ambiguous point": (f"{HEADER}\n1,0,a,1.234,1,2,3,0".replace(",", ";"), "row 2, column 'load' .*ambiguous"),
    "one cell too many": (CLEAN.replace("1234.5", "1234,5"), "row 4 has more cells"),
    "bare decimal commas": (CLEAN.replace(".", ","), "row 2 has more cells"),
    "many cells too many": (CLEAN.replace(ROWS[3], ROWS[3].replace(".", ",")), "row 5 has more cells"),
    "no flag": (CLEAN.replace("true", "2"), "row 5, column 'done' holds 2, which is no flag"),
    "respelt agent": (CLEAN.replace("1,1,unit_2", "1,1,Unit_2"), "row 4, column 'unit' holds 'Unit_2'"),
    "stray code": (CLEAN.replace("1,1,unit_2", "1,1,unit_2\x1b[0m"), "row 4, column 'unit' .*control character"),
    "misspelt column": (CLEAN.replace("profit", "proffit"), "no column 'profit' for reward. Did you mean 'proffit'"),
    "doubled column": (CLEAN.replace("load,price", "load,load"), "several columns of one name"),
    "only a header": (HEADER, "it has no rows"),
    "nothing": ("", "it is empty"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_a_fault_is_refused_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=rf"Cannot read .*plant\.csv: .*{message}"):
        read(content)


def test_an_option_settles_what_is_ambiguous(read):
    assert plain(read(AMBIGUOUS_DATES, date_format="%d/%m/%Y")) == EPISODES
    assert read(AMBIGUOUS_DATES, date_format="%m/%d/%Y").episodes[0]["unit_2"][1].tolist() == [[3.5], [22], [0]]
    for decimal, load in ((",", 1.25), (".", 1250)):
        assert (
            read(REFUSED["ambiguous number"][0].replace("234", "250"), decimal=decimal).episodes[0]["a"][0][0, 0]
            == load
        )


def test_spaces_follow_from_the_cells_unless_they_are_given(read):
    def action_space(logs):
        return logs.roster.agent_spaces["unit_10"][1]

    # That unit's own actions happen to be whole, but those of its role are not.
    assert action_space(read(CLEAN)) == Box(0, 22, (1,))
    choices = with_cells("power", "120312")
    assert action_space(read(choices)) == Discrete(4)
    assert action_space(read(choices, action_space=Box(0, 5, (1,)))) == Box(0, 5, (1,))
    assert action_space(read(choices, action_space={"unit_1*": Discrete(9)})) == Discrete(9)
    assert action_space(read(with_cells("power", ["0", "2000"] * 3))) == Box(0, 2000, (1,))
    with pytest.raises(ValueError, match="row 5, column 'power' holds 22, which is outside Box"):
        read(CLEAN, action_space=Box(0, 20, (1,)))
    with pytest.raises(ValueError, match="has 2 columns for its observation, but its space.*has 3"):
        read(CLEAN, observation_space=Box(0, 1, (3,)))


def test_a_lone_agent_and_a_lone_episode_need_no_columns(read):
    logs = read("\n".join([HEADER, ROWS[0], *ROWS[2:4]]), agent=None, episode=None, observation=["lo*", "price"])
    assert plain(logs) == [{"agent_0": EPISODES[0]["unit_2"]}]
    assert logs.roster.solo


@pytest.mark.parametrize("name", ["logs.csv", "logs.parquet", None])
def test_a_written_table_reads_back(tmp_path, name):
    observed = Dict(mood=Discrete(3), place=Box(-1, 1, (2, 2)))
    spaces = {"=SUM(A1)": (observed, Discrete(3)), "b": (Box(-1, 1, (2,)), Box(-1, 1, (2,)))}
    spaces["c"] = (Box(-1, 1, (2,)), MultiDiscrete([2, 3]))
    game = Game(spaces, observe=noise, pay=lambda game, _: game.rng.normal(), stays={"b": (1, 3)})
    recorded = record_demonstrations("random", game, 3, seed=0)
    frame = recorded.to_table(name and tmp_path / name)
    given = {"observation_space": {"=SUM(A1)": observed}, "action_space": {"c": spaces["c"][1]}}
    again = Demonstrations.from_table(tmp_path / name if name else frame, **given)

    for episode, read_episode in zip(recorded.episodes, again.episodes, strict=True):
        assert episode.keys() == read_episode.keys()
        for agent, own in episode.items():
            np.testing.assert_equal(tuple(read_episode[agent]), tuple(own))
            np.testing.assert_equal(vars(read_episode[agent]), vars(own) | {"final_observation": None})
    if name == "logs.csv":
        assert ",'=SUM(A1)," in (tmp_path / name).read_text()


def test_rewards_steps_and_spaces_survive_a_file(tmp_path):
    full = Trajectory([[0], [1], [2]], [0, 1], rewards=[0.5, 1], steps=[1, 4], terminated=[0, 0])
    Demonstrations([{"a": full}, {"a": ([[7]], [1])}], action_space=Discrete(5)).save(tmp_path / "logs")
    logs = Demonstrations.load(tmp_path / "logs")
    first, second = (episode["a"] for episode in logs.episodes)
    assert (first.rewards.tolist(), first.steps.tolist(), first.final_observation.tolist()) == ([0.5, 1], [1, 4], [2])
    assert (second.rewards, second.final_observation) == (None, None)
    assert logs.roster.agent_spaces["a"][1] == Discrete(5)


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"rewards": [1]}, "one number for each of its 2 actions"),
        ({"rewards": [1, np.nan]}, "row 1 holds NaN"),
        ({"steps": [1, 1]}, "rising whole numbers"),
        ({"final_observation": [1, 2]}, "has the shape"),
    ],
)
def test_a_trajectorys_extras_are_checked(extras, message):
    with pytest.raises(ValueError, match=message):
        Demonstrations([{"a": Trajectory([[0], [1]], [0, 1], **extras)}])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_data_set_of_minari_opens(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.float32([[0], [1], [2]]),
        actions=np.array([1, 0]),
        rewards=[0.5, 2.0],
        terminations=[False, False],
        truncations=[False, True],
        infos={},
    )
    spaces = {"observation_space": Box(0, 9, (1,)), "action_space": Discrete(4)}
    minari.create_dataset_from_buffers("walk-v0", [episode], **spaces)

    logs = Demonstrations.from_minari("walk-v0")
    walk = logs.episodes[0]["agent_0"]
    assert (walk[1].tolist(), walk.rewards.tolist(), walk.final_observation.tolist()) == ([1, 0], [0.5, 2], [2])
    assert logs.roster.agent_spaces == {"agent_0": tuple(spaces.values())}
