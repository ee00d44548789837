// A classic script in the head, so that a chosen theme is there before the first paint.

{
  const THEMES = ["system", "light", "dark"];
  const root = document.documentElement;
  root.dataset.theme = "system";
  try {
    root.dataset.theme = localStorage.getItem("layershift.theme") ?? "system";
  } catch {} // storage may be forbidden

  addEventListener("DOMContentLoaded", () => {
    const button = document.getElementById("theme");
    const label = () => (button.textContent = `Theme: ${root.dataset.theme}`);
    label();
    button.addEventListener("click", () => {
      root.dataset.theme = THEMES[(THEMES.indexOf(root.dataset.theme) + 1) % THEMES.length];
      label();
      dispatchEvent(new Event("themechange"));
      try {
        localStorage.setItem("layershift.theme", root.dataset.theme);
      } catch {}
    });
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
    dispatchEvent(new Event("themechange"));
  });
}
