// Light or dark: the system's choice, until the reader makes another.

const KEY = "hipfind.theme";
const THEMES = ["auto", "light", "dark"];

export function offerThemes(button) {
  const apply = (theme) => {
    document.documentElement.dataset.theme = theme;
    button.textContent = `Theme: ${theme}`;
  };
  apply(localStorage.getItem(KEY) ?? THEMES[0]);
  button.addEventListener("click", () => {
    const next = THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length];
    localStorage.setItem(KEY, next);
    apply(next);
  });
}
