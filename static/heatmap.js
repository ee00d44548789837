// A grid of levels on a canvas: a row for each layer, and a column for each expert.

const LEFT = 46; // room for labels, in CSS pixels
const BOTTOM = 20;
const HEIGHT = 288; // the rows share it, each within these limits:
const ROW = { least: 5, most: 26 };
const SHADES = 32;

/** The smallest round step that leaves `room` pixels between labels. */
const labelStep = (size, room) => [1, 2, 4, 8, 16, 32, 64, 128].find((step) => step * size >= room) ?? 256;

/** Draws `levels`, each from 0 to 1. Returns where the cells are. */
export function drawHeat(canvas, layers, levels) {
  const columns = Math.max(...levels.map((row) => row.length));
  const height = Math.min(Math.max(Math.floor(HEIGHT / levels.length), ROW.least), ROW.most);
  const width = (canvas.clientWidth - LEFT) / columns;
  const bottom = height * levels.length;
  const scale = devicePixelRatio;
  canvas.style.height = `${bottom + BOTTOM}px`;
  canvas.width = Math.round(canvas.clientWidth * scale);
  canvas.height = Math.round((bottom + BOTTOM) * scale);

  // The style sheet chooses the colours, through properties that the canvas has no other use for.
  const { color, borderTopColor: cold, borderBottomColor: hot, fontFamily } = getComputedStyle(canvas);
  const pen = canvas.getContext("2d");
  const gap = Math.round(scale * (Math.min(width, height) >= 20 ? 2 : Math.min(width, height) >= 7 ? 1 : 0));
  const x = (column) => Math.round((LEFT + column * width) * scale);
  const y = (row) => Math.round(row * height * scale);
  const shades = Array.from({ length: SHADES + 1 }, () => []);
  levels.forEach((cells, row) => cells.forEach((level, column) => shades[Math.ceil(level * SHADES)].push(row, column)));
  shades.forEach((cells, shade) => {
    pen.fillStyle = `color-mix(in srgb, ${hot} ${(100 * shade) / SHADES}%, ${cold})`;
    for (let index = 0; index < cells.length; index += 2) {
      const [row, column] = [cells[index], cells[index + 1]];
      pen.fillRect(x(column), y(row), Math.max(x(column + 1) - x(column) - gap, 1), y(row + 1) - y(row) - gap);
    }
  });

  pen.scale(scale, scale);
  Object.assign(pen, { fillStyle: color, font: `10px ${fontFamily}`, textBaseline: "middle", textAlign: "right" });
  for (let row = 0; row < levels.length; row += labelStep(height, 20)) {
    pen.fillText(row ? layers[row] : `Layer ${layers[row]}`, LEFT - 7, Math.max((row + 0.5) * height, 5));
  }
  pen.fillText("Expert", LEFT - 7, bottom + 11);
  pen.textAlign = "center";
  for (let column = 0; column < columns; column += labelStep(width, 30)) {
    pen.fillText(column, LEFT + Math.max((column + 0.5) * width, 3), bottom + 11);
  }
  return { left: LEFT, width, height };
}
