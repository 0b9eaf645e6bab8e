"""The settings for the policy that `export policy` writes."""

from condormeter.settings.types import Positive, SettingsSection, WordList, is_listed, matches_any


class PolicySettings(SettingsSection):
    owners: WordList = ["*"]
    groups: WordList = ["*"]
    exempt_owners: WordList = []
    exempt_groups: WordList = []
    silent_days: Positive = 30
    sizes_disk: bool = True

    def covers(self, owner: str | None, group: str | None) -> bool:
        is_chosen = matches_any(owner, self.owners) and matches_any(group, self.groups)
        return is_chosen and not is_listed(owner, group, self.exempt_owners, self.exempt_groups)
