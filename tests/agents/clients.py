"""How to run each agent, with the settings of docs/agents.md, and how to call its tools."""

import json

PROMPT = "Read every file, one step at a time."


class ClaudeCode:
    summary_request = "create a detailed summary"

    def command(self, url, model, context, home):
        settings = {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "none",
            "ANTHROPIC_MODEL": model,
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": model,
            "ANTHROPIC_DEFAULT_SONNET_MODEL": model,
            "ANTHROPIC_DEFAULT_OPUS_MODEL": model,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(context),
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_AUTOUPDATER": "1",
        }
        return ["claude", "--print", PROMPT], settings

    def read(self, path):
        return "Read", {"file_path": str(path)}

    view = read

    def run(self, command):
        return "Bash", {"command": command}


class Codex:
    summary_request = "CONTEXT CHECKPOINT COMPACTION"

    def command(self, url, model, context, home):
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(f"""
model = {json.dumps(model)}
model_provider = "draftwire"
model_context_window = {context}
check_for_update_on_startup = false

[model_providers.draftwire]
name = "draftwire"
base_url = "{url}/v1"
env_key = "DRAFTWIRE_API_KEY"

[analytics]
enabled = false
""")
        return ["codex", "exec", "--skip-git-repo-check", PROMPT], {"DRAFTWIRE_API_KEY": "none"}

    def read(self, path):
        return self.run(f"cat {path}")

    def view(self, path):
        return "view_image", {"path": str(path)}

    def run(self, command):
        return "exec_command", {"cmd": command}
