// A V4L2 driver for LD_PRELOAD, so that OpenCV's own code runs. A regular file is the device node: its content is
// each frame, and deleting it unplugs the camera. As in UVC, a new format resets the rate, values snap to the nearest
// supported one, and automatic exposure rejects an exposure time.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/videodev2.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { BUFFER_BYTES = 1 << 20 };
static struct { ino_t node; unsigned format, width, height, fps; int mode, exposure; } camera;
static int fail(int code) { errno = code; return -1; }

int ioctl(int fd, unsigned long request, void *argument) {
  struct stat node;
  if (_IOC_TYPE(request) != 'V' || fstat(fd, &node)) return syscall(SYS_ioctl, fd, request, argument);
  if (!node.st_nlink) return fail(ENODEV);
  if (node.st_ino != camera.node)
    camera = (typeof(camera)){node.st_ino, V4L2_PIX_FMT_YUYV, 640, 480, 30, V4L2_EXPOSURE_APERTURE_PRIORITY, 156};
  struct v4l2_pix_format *pix = &((struct v4l2_format *)argument)->fmt.pix;
  struct v4l2_fract *interval = &((struct v4l2_streamparm *)argument)->parm.capture.timeperframe;
  struct v4l2_buffer *buffer = argument;
  struct v4l2_control *control = argument;
  switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
      ((struct v4l2_capability *)argument)->capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING;
      return 0;
    case VIDIOC_S_FMT:
      camera.format = pix->pixelformat == V4L2_PIX_FMT_MJPEG && getenv("MJPEG") ? pix->pixelformat : V4L2_PIX_FMT_YUYV;
      camera.width = pix->width > 640 && camera.format == V4L2_PIX_FMT_MJPEG ? 1280 : 640;
      camera.height = camera.width == 1280 ? 720 : 480;
      camera.fps = 30;  // Falls through.
    case VIDIOC_G_FMT:
      *pix = (struct v4l2_pix_format){camera.width, camera.height, camera.format, .sizeimage = BUFFER_BYTES};
      return 0;
    case VIDIOC_S_PARM:
      camera.fps = interval->denominator > 22 ? 30 : 15;  // Falls through.
    case VIDIOC_G_PARM:
      *interval = (struct v4l2_fract){1, camera.fps};
      return 0;
    case VIDIOC_S_CTRL:
      if (control->id == V4L2_CID_EXPOSURE_AUTO) camera.mode = control->value;
      else if (camera.mode != V4L2_EXPOSURE_MANUAL) return fail(EACCES);
      else camera.exposure = control->value < 2000 ? control->value : 2000;  // Falls through.
    case VIDIOC_G_CTRL:
      control->value = control->id == V4L2_CID_EXPOSURE_AUTO ? camera.mode : camera.exposure;
      return 0;
    case VIDIOC_STREAMON:
      fprintf(stderr, "driver: %.4s %ux%u at %u, %s %d\n", (char *)&camera.format, camera.width, camera.height,
              camera.fps, camera.mode == V4L2_EXPOSURE_MANUAL ? "manual" : "automatic", camera.exposure);
      return 0;
    case VIDIOC_DQBUF:  // Always the first buffer, which the node's content fills.
      usleep(1000000 / camera.fps);
      buffer->index = 0;
      buffer->bytesused = node.st_size;  // Falls through.
    case VIDIOC_QUERYBUF:
      buffer->length = BUFFER_BYTES;
      buffer->m.offset = 0;
      return 0;
    case VIDIOC_REQBUFS: case VIDIOC_QBUF: case VIDIOC_QUERYCTRL: case VIDIOC_STREAMOFF:
      return 0;
  }
  return fail(ENOTTY);
}
