// One small chart over time. A canvas cannot read CSS variables, so a new theme needs a new one.

import { setText } from "./dom.js";
import uPlot from "./vendor/uPlot.esm.js";

const [SHORTEST_SECONDS, HEIGHT_PX] = [60, 112];

function resolve(element, token) {
  element.style.color = `var(${token})`;
  return getComputedStyle(element).color;
}

function markMoves(plot, times, colour) {
  const { ctx, bbox } = plot;
  ctx.save();
  Object.assign(ctx, { strokeStyle: colour, lineWidth: devicePixelRatio });
  ctx.setLineDash([3 * devicePixelRatio, 3 * devicePixelRatio]);
  ctx.beginPath();
  for (const x of times.map((time) => plot.valToPos(time, "x", true))) {
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
  }
  ctx.stroke();
  ctx.restore();
}

const ago = (seconds) => (!seconds ? "now" : seconds % 60 ? `${seconds} s` : `${-seconds / 60} min`).replace("-", "");

/**
 * `look` has a colour token for each series, `tick` to label the axis, `read` to sum up one
 * moment's values, and perhaps `top` and `dots`. Times are seconds before now, so at most 0.
 */
export function makePlot(figure, look) {
  const box = figure.querySelector(".plot");
  const [quiet, line] = [resolve(box, "--quiet"), resolve(box, "--line")];
  const axis = { stroke: quiet, font: `10px ${getComputedStyle(box).fontFamily}`, ticks: { show: false }, gap: 4 };
  let moves = [];

  function read({ data: [, ...series], cursor }) {
    const index = cursor.idx ?? series[0].findLastIndex((_, at) => series.some((each) => each[at] !== null));
    const values = series.map((each) => each[index]).filter((value) => value != null);
    setText(figure.querySelector(".reading"), values.length ? look.read(values) : "–");
  }

  const series = look.colours.map((token) => {
    const stroke = resolve(box, token);
    if (look.dots) return { stroke, paths: () => null, points: { show: true, size: 5, fill: stroke } };
    const fill = look.colours.length === 1 ? stroke.replace(")", ", 0.12)") : undefined;
    return { stroke, fill, width: 1.5, points: { show: false } };
  });
  const options = {
    width: box.clientWidth,
    height: HEIGHT_PX,
    padding: [8, 12, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, points: { show: false } },
    scales: {
      x: { time: false, range: (_, oldest) => [Math.min(oldest ?? 0, -SHORTEST_SECONDS), 0] },
      y: { range: (_, __, most) => [0, look.top ?? (most * 1.15 || 10)] },
    },
    axes: [
      { ...axis, size: 22, gap: 8, space: 50, incrs: [15, 30, 60, 120, 300], grid: { show: false }, values: (_, ticks) => ticks.map(ago) },
      { ...axis, size: 42, space: 26, grid: { stroke: line, width: 1 }, values: (_, ticks) => ticks.map(look.tick) },
    ],
    series: [{}, ...series],
    hooks: { draw: [(plot) => markMoves(plot, moves, quiet), read], setCursor: [read] },
  };
  const plot = new uPlot(options, [[], ...series.map(() => [])], box);
  const observer = new ResizeObserver(() => plot.setSize({ width: box.clientWidth, height: HEIGHT_PX }));
  observer.observe(box);
  return {
    draw(data, moveTimes) {
      moves = moveTimes;
      plot.setData(data);
    },
    destroy() {
      observer.disconnect();
      plot.destroy();
    },
  };
}
