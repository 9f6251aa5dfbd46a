from frontends._commands.flags.config_file import read_config


def test_keys_stay_as_typed_through_a_merge_and_a_null_is_no_key(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text("<<: {api-key: [007, no, null], revision: 0123}\nport: 1")
    assert read_config(path) == (
        ["--revision=0123", "--port=1"],
        {"--api-key": ["007", "no", None]},
    )
